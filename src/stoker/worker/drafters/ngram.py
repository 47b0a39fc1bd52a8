"""Drafts what followed the sequence's last few tokens before, in itself or in recent outputs."""

from array import array

from stoker.core.plan import Plan, Wish
from stoker.worker.drafters.base import Drafter
from stoker.worker.verification import Draft

_TOKEN_BYTES = array("i").itemsize
_RECENT_BYTES = 2**16 * _TOKEN_BYTES
_MAX_SCOPES = 64
_END = array("i", [-1]).tobytes()


class NgramDrafter(Drafter):
    def __init__(self, max_depth: int, max_ngram_size: int, shares_outputs: bool) -> None:
        super().__init__()
        self.max_depth = self.max_size = max_depth
        self._sizes = range(max_ngram_size, min(max_ngram_size, 2) - 1, -1)
        self._shares_outputs = shares_outputs
        self._recent: dict[bytes, bytearray] = {}  # By cache scope, least recent first.

    def take_changes(self, plan: Plan) -> None:
        super().take_changes(plan)
        for scope, output in plan.ended_outputs if self._shares_outputs else ():
            recent = self._recent[scope] = self._recent.pop(scope, bytearray())
            recent += output.tobytes() + _END
            del recent[:-_RECENT_BYTES]
            if len(self._recent) > _MAX_SCOPES:
                del self._recent[next(iter(self._recent))]

    def propose(self, wishes: list[Wish]) -> list[Draft]:
        return [Draft.chain(self._look_up(wish)) for wish in wishes]

    def _look_up(self, wish: Wish) -> list[int]:
        own, count = wish.tokens.tobytes(), wish.depth
        recent = self._recent.get(self.requests[wish.slot].cache_scope, b"")
        for size in self._sizes:
            ngram = own[-size * _TOKEN_BYTES :]
            # A match near the end is a loop, which goes round again.
            if following := _after_last(own, ngram, count):
                return (following * count)[:count]
            if following := _after_last(recent, ngram, count):
                end = following.index(-1) if -1 in following else count
                if end:
                    return following[:end]
        return []


def _after_last(text: bytes | bytearray, ngram: bytes, count: int) -> list[int]:
    start = text.rfind(ngram, 0, len(text) - _TOKEN_BYTES)
    while start > 0 and start % _TOKEN_BYTES:  # Bytes that match across tokens.
        start = text.rfind(ngram, 0, start + len(ngram) - 1)
    first = start + len(ngram)
    return [] if start < 0 else array("i", text[first : first + count * _TOKEN_BYTES]).tolist()
