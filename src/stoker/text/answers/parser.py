"""Turns one answer's text into parts. They are the same however the text is split."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from stoker.text.answers import harmony
from stoker.text.answers.formats import HARMONY_THINKING, CallFormat, ThinkingTags
from stoker.text.answers.parts import Part, PartKind, PartWriter
from stoker.text.answers.scanner import Scanner, Waits
from stoker.text.pieces import Pieces


class AnswerParser:
    """An answer is thinking, if it opens with that, and then text and calls in any order."""

    def __init__(
        self,
        thinking: ThinkingTags | None = None,
        calls: CallFormat | None = None,
        *,
        schemas: Mapping[str, Any] | None = None,
        free_text_tools: Collection[str] = (),
        max_calls: int | None = None,
        starts_in_thinking: bool = False,
        is_continuation: bool = False,
    ) -> None:
        self.has_thought = starts_in_thinking
        # Once set, all further text is just text, and need not be pushed.
        self.is_plain = thinking is None and calls is None
        self._thinking = thinking
        self._closer_initial = thinking.closer[0] if thinking else ""
        self._is_thinking = self._is_mid_thought = False
        self._calls = calls
        self._scanner = Scanner()
        self._writer = PartWriter(self._scanner, schemas or {}, free_text_tools, max_calls)
        self._writer.trims_start = starts_in_thinking and not is_continuation
        self._reader = iter(()) if self.is_plain else self._read()
        if thinking is HARMONY_THINKING:
            begun: PartKind | None = "text" if is_continuation else None
            begun = "thinking" if starts_in_thinking else begun
            self._reader = harmony.read_messages(self._scanner, self._writer, begun, self._think)

    @property
    def num_calls(self) -> int:
        return self._writer.num_calls

    def was_stopped_in_call(self, stop_reason: str | int | None) -> bool:
        """Whether a stop string has cut the last call's arguments short."""
        return isinstance(stop_reason, str) and self._writer.has_unfinished_call

    @property
    def markup(self) -> tuple[str, ...]:
        """Special tokens inside these strings must be decoded, or the parser cannot see them."""
        tags, calls = self._thinking, self._calls
        if tags is HARMONY_THINKING:
            return harmony.MARKUP
        markup = (tags.opener, tags.closer) if tags else ()
        return (*markup, *calls.openers, *calls.closers, *calls.inner_markup) if calls else markup

    def push(self, text: str, *, is_last: bool = False) -> list[Part]:
        if self.is_plain:
            return [Part("text", text)] if text else []
        self._scanner.feed(text)
        self._scanner.ended = is_last
        next(self._reader, None)
        self._is_mid_thought = self._is_thinking and self._scanner.is_empty and self._writer.is_idle
        return self._writer.drain()

    def passes_as_thinking(self, text: str) -> bool:
        """Whether `text`, not empty, is just more thinking, and need not be pushed."""
        return self._is_mid_thought and self._closer_initial not in text and not text[-1].isspace()

    def count_thinking_tokens(self, token_ids: Sequence[int], pieces: Pieces) -> int:
        """How many of the answer's tokens were spent on thinking, with its tags."""
        if not self.has_thought or self._thinking is None:
            return 0
        spelled = [pieces[token_id] for token_id in token_ids]
        before, closer, _ = b"".join(spelled).partition(self._thinking.closer.encode())
        if not closer:
            return len(token_ids)
        return bisect_left(list(accumulate(map(len, spelled))), len(before + closer)) + 1

    def _think(self, is_thinking: bool) -> None:
        self._is_thinking = is_thinking
        self.has_thought |= is_thinking

    def _read(self) -> Waits[None]:
        scanner, writer = self._scanner, self._writer
        if tags := self._thinking:
            scanner.mark()
            if (yield from scanner.accept(tags.opener)):
                scanner.commit()
                self.has_thought = writer.trims_start = True
            scanner.rewind()
            if self.has_thought:
                self._is_thinking = True
                yield from scanner.through((tags.closer,), writer.thinking)
                self._is_thinking = False
                writer.end_thinking()
                yield from scanner.peek_past_space()
        if self._calls:
            yield from self._read_text_and_calls(self._calls)
        writer.text(scanner.take_all())
        writer.end_text()
        self.is_plain = True

    def _read_text_and_calls(self, calls: CallFormat) -> Waits[None]:
        if calls.may_start_bare:
            yield from self._read_calls(calls, "")
        writer = self._writer
        while True:
            markers = calls.openers + calls.closers if writer.num_calls else calls.openers
            marker = yield from self._scanner.through(markers, writer.text)
            if marker is None:
                return
            if marker in calls.openers:
                yield from self._read_calls(calls, marker)

    def _read_calls(self, calls: CallFormat, opener: str) -> Waits[None]:
        scanner, writer = self._scanner, self._writer
        num_before = writer.num_calls
        scanner.mark()
        assert calls.read is not None
        yield from calls.read(scanner, writer, opener)
        scanner.rewind()
        writer.end_call()
        if writer.num_calls == num_before:
            writer.text(opener)
