"""What goes into the engine and what comes out of it. Every protocol translates to these.

All of it is tokens, already validated, and fit to cross a socket as MessagePack.
"""

from typing import Literal

from msgspec import Struct

from stoker.core.images import Image
from stoker.core.lora import Adapter
from stoker.core.rules import Rules
from stoker.core.scores import Detail, Scores

MAX_STOP_IDS = 256

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Sampler(Struct, frozen=True, array_like=True):
    """How one sequence's tokens are drawn, with every default resolved."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token; at most the vocabulary's size.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # Over the prompt and the output.
    presence_penalty: float = 0.0  # Over the output alone.
    frequency_penalty: float = 0.0  # Over the output alone.
    seed: int = 0  # 0 <= seed < 2**64
    min_tokens: int = 0  # No stop id is drawn until the output is this long.


class Beams(Struct, frozen=True, array_like=True):
    """Requests with the same `search_id` share a beam search, and each gets one of its results."""

    search_id: int
    width: int
    length_penalty: float
    early_stopping: bool | Literal["never"]


class Fork(Struct, frozen=True, array_like=True):
    """A request that goes on from where another ended, on its pages, and that may be forked too."""

    family: int
    parent_id: int | None  # None for the first of its family.


class Sender(Struct, frozen=True, array_like=True):
    """Whose a server's request is, which decides its turn and what it may share."""

    tenant: str = ""
    weight: float = 1.0  # The tenant's share of tokens, relative to the others'.
    priority: int = 0  # Among the tenant's own requests, lower starts sooner.
    cache_scope: bytes = b""  # Empty or 32 bytes. Nothing is shared across scopes.


class Request(Struct, array_like=True):
    """A prompt to continue. The prompt and the output together never pass the context."""

    id: int
    prompt_ids: list[int]
    max_tokens: int | None = None  # Counts `output_ids`. None runs to the end of the context.
    sampler: Sampler = Sampler()
    stop_ids: list[int] = []  # The model's EOS ids are among them unless they are ignored.
    output_ids: list[int] = []  # Earlier output to resume from; it is not sent back again.
    rules: Rules | None = None
    prompt_detail: Detail | None = None  # Asks for scores, as does the next.
    output_detail: Detail | None = None
    beams: Beams | None = None
    fork: Fork | None = None
    adapter: Adapter | None = None
    draft_ids: list[int] = []  # A guess at the output.
    sender: Sender | None = None
    makes_offer: bool = False  # Its prompt's pages are to be kept for another server to read.
    offer: bytes = b""  # Another server's, of this prompt's pages.
    images: list[Image] = []  # In the order of the prompt.

    @property
    def cache_scope(self) -> bytes:
        return self.sender.cache_scope if self.sender else b""


class Finish(Struct, array_like=True):
    """The last word on a request. Each request gets exactly one."""

    request_id: int
    reason: FinishReason
    num_cached_tokens: int = 0  # Prompt tokens that the prefix index supplied.
    error: str | None = None
    num_drafted_tokens: int = 0
    num_accepted_tokens: int = 0
    num_pauses: int = 0
    offer: bytes = b""  # Empty if the prompt fills no page.


class Deltas(Struct, array_like=True):
    """What one step produced: `token_ids[i]` extends request `request_ids[i]`.

    A stop id is delivered like any token, together with its request's `Finish`. Scores come no
    later than their tokens.
    """

    request_ids: list[int] = []
    token_ids: list[int] = []
    finishes: list[Finish] = []
    scores: list[Scores] = []
