"""What every protocol translates a request to, and the interface of its reply."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from stoker.api.client import EngineClient, TextStream
from stoker.api.generation import Generation
from stoker.core.errors import RequestError
from stoker.core.request import Sender
from stoker.core.sampling import SamplingParams
from stoker.core.status import EngineInfo
from stoker.text.answers.parser import AnswerParser
from stoker.text.model_text import ModelText

Json = dict[str, Any]

encode_json = msgspec.json.Encoder().encode


class UnknownModelError(RequestError):
    pass


@dataclass(frozen=True)
class ServedModel:
    name: str
    text: ModelText
    context: int
    vocab_size: int

    @classmethod
    def of(cls, name: str, text: ModelText, info: EngineInfo) -> "ServedModel":
        return cls(name, text, info.capacity.max_seq_len, info.vocab_size)

    def encode(self, text: str, params: SamplingParams, *, add_special_tokens: bool) -> list[int]:
        """However long the text is, little more than a context of it is encoded."""
        tokenizer = self.text.require_tokenizer("A text prompt", "prompt")
        if num_kept := params.num_prompt_tokens_kept(self.context):
            text = tokenizer.tail(text, min(num_kept, self.context))
            return tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, context=self.context)


class Reply(ABC):
    """Renders one request's reply, whole or as server-sent events. Each generation has an index."""

    generations: Sequence[Generation]  # Set once they have been submitted.
    timings: Callable[[], Json] | None = None  # Set by a server, if the request asks for them.

    @abstractmethod
    def whole(self, texts: Sequence[str]) -> Json: ...

    @abstractmethod
    def first_events(self, index: int) -> bytes: ...

    @abstractmethod
    def events(self, index: int, text: str) -> bytes:
        """For the tokens that have come since the last call, and the text that they add."""

    @abstractmethod
    def last_events(self, index: int, text: str) -> bytes: ...

    def closing_events(self) -> bytes:
        """After the last events of every generation."""
        return b""

    @abstractmethod
    def error_events(self, message: str) -> bytes: ...


@dataclass(slots=True)
class Job:
    prompts: Sequence[Sequence[int]]
    params: SamplingParams
    reply: Reply
    markup: tuple[str, ...] = ()  # Special tokens that the reply needs in the text.
    makes_offer: bool = False  # As in `Request`, and so is the next.
    offer: bytes = b""

    def start(
        self,
        client: EngineClient,
        arrival_time: float,
        *,
        streaming: bool,
        sender: Sender | None = None,
    ) -> list[TextStream]:
        streams = client.start(
            self.prompts,
            self.params,
            arrival_time=arrival_time,
            streaming=streaming,
            markup=self.markup,
            sender=sender,
            makes_offer=self.makes_offer,
            offer=self.offer,
        )
        self.reply.generations = [stream.generation for stream in streams]
        return streams


def new_id(prefix: str) -> str:
    return prefix + os.urandom(16).hex()


def count_acceptance(generations: Sequence[Generation]) -> Json:
    """Under the names of chat completions, since the other APIs have none."""
    num_accepted = sum(each.num_accepted_tokens for each in generations)
    num_rejected = sum(each.num_drafted_tokens for each in generations) - num_accepted
    return {"accepted_prediction_tokens": num_accepted, "rejected_prediction_tokens": num_rejected}


def count_thinking_tokens(parser: AnswerParser, generation: Generation) -> int:
    assert generation.tokenizer is not None
    pieces = generation.tokenizer.pieces(skip_special_tokens=False)
    return parser.count_thinking_tokens(generation.token_ids, pieces)


def sendable(message: str) -> str:
    """An error can quote anything, even text that JSON cannot carry."""
    return message.encode(errors="backslashreplace").decode()
