"""A request as the scheduler tracks it, from arrival to its end, through any pauses."""

from array import array
from dataclasses import dataclass, field

from msgspec.structs import replace

from stoker.core.request import Request


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    arrival: int  # Lower is older.
    length: int  # Committed tokens: the prompt and the output delivered so far.
    limit: int  # The length at which it must end.
    stated_output: int  # The output's length where that can be relied on, else 0.
    slot: int = -1  # While it runs.
    num_cached_tokens: int | None = None  # Set by its first admission.
    num_drafted_tokens: int = 0
    num_accepted_tokens: int = 0
    num_pauses: int = 0
    has_awaited_pages: bool = False  # From host memory.
    # Both stay empty until it nears the head of the queue, so a long queue costs little.
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    page_keys: list[bytes] = field(default_factory=list)

    @property
    def output_length(self) -> int:
        return self.length - len(self.request.prompt_ids)

    @property
    def is_forked(self) -> bool:
        return self.request.fork is not None and self.request.fork.parent_id is not None

    @property
    def may_draft(self) -> bool:
        """A processor may keep state, and a slow grammar would need a mask for each guess."""
        rules = self.request.rules
        return not rules or not (
            rules.processors or (rules.compiled and rules.compiled.pace.is_slow)
        )

    @property
    def may_branch(self) -> bool:
        """Penalties read all earlier places in the cache, which in a tree hold other paths."""
        sampler = self.request.sampler
        return sampler.repetition_penalty == 1 and not (
            sampler.presence_penalty or sampler.frequency_penalty
        )

    def resumed_request(self) -> Request:
        """The request with all its output so far."""
        request = self.request
        if self.output_length == len(request.output_ids):
            return request
        return replace(request, output_ids=self.tokens[len(request.prompt_ids) :].tolist())

    def load_tokens(self) -> None:
        if not self.tokens:
            self.tokens.fromlist(self.request.prompt_ids)
            self.tokens.fromlist(self.request.output_ids)
