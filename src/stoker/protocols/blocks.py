"""Replies that are a list of blocks, each opened, filled and closed: Responses and Messages."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.protocols.job import Json, Reply, count_thinking_tokens, encode_json, new_id
from stoker.protocols.toolbox import Tool, Toolbox
from stoker.text.answers.parser import AnswerParser
from stoker.text.answers.parts import PartKind


@dataclass(slots=True)
class Block:
    kind: PartKind  # A call holds its own arguments.
    index: int
    tool: Tool
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A whole reply is what the stream would have added up to."""

    def __init__(self, parser: AnswerParser, toolbox: Toolbox) -> None:
        self._parser = parser
        self._toolbox = toolbox
        self._blocks: list[Block] = []

    def whole(self, texts: Sequence[str]) -> Json:
        self._finish(texts[0])
        return self._result()

    def first_events(self, index: int) -> bytes:
        return self._frame(self._start())

    def events(self, index: int, text: str) -> bytes:
        return self._frame(self._advance(text, is_last=False))

    def last_events(self, index: int, text: str) -> bytes:
        return self._frame(self._finish(text) + self._end())

    def _advance(self, text: str, *, is_last: bool) -> list[Json]:
        events = []
        blocks = self._blocks
        for kind, piece in self._parser.push(text, is_last=is_last):
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                if blocks:
                    events += self._close(blocks[-1])
                tool = self._toolbox.find(piece if kind == "call" else "")
                blocks.append(Block(kind, len(blocks), tool))
                events += self._open(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(piece)
                events.append(self._fill(blocks[-1], piece))
        return events

    def _finish(self, text: str) -> list[Json]:
        events = self._advance(text, is_last=True)
        if not self._blocks:  # Clients take the first block for granted.
            self._blocks.append(Block("text", 0, Tool("")))
            events += self._open(self._blocks[0])
        (generation,) = self.generations
        was_stopped = self._parser.was_stopped_in_call(generation.stop_reason)
        self._blocks[-1].is_cut_off = was_stopped or generation.finish_reason == "length"
        return events + self._close(self._blocks[-1])

    def _num_thinking_tokens(self) -> int:
        return count_thinking_tokens(self._parser, self.generations[0])

    def _frame(self, events: list[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_json(event))
            for event in events
        )

    @abstractmethod
    def _start(self) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _fill(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _end(self) -> list[Json]: ...

    @abstractmethod
    def _result(self) -> Json: ...
