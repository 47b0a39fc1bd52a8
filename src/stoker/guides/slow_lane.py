"""Keeps grammars whose masks take long from delaying other sequences.

Once one of a grammar's masks has been slow, its sequences get their masks from other threads, and
sit out the steps that are planned meanwhile. A busy host can make any mask slow, so that ends after
enough quick ones.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from time import thread_time

from llguidance import LLMatcher

SLOW_SECONDS = 0.008  # Of one thread's time. Most masks take a hundredth of this.

_NUM_THREADS = 2
# In quick masks. Each term is eight times the one before.
_FIRST_TERM, _LONGEST_TERM = 32, 2048


class Pace:
    """Whether one grammar's masks are slow."""

    def __init__(self) -> None:
        self._term, self._num_left = _FIRST_TERM // 8, 0

    @property
    def is_slow(self) -> bool:
        return self._num_left > 0

    def note(self, seconds: float) -> None:
        """What one of its masks took."""
        if seconds > SLOW_SECONDS:
            self._term = min(self._term * (1 if self.is_slow else 8), _LONGEST_TERM)
            self._num_left = self._term
        elif self.is_slow:
            self._num_left -= 1

    def compute_mask(self, matcher: LLMatcher) -> bytes:
        began, mask = thread_time(), matcher.compute_bitmask()
        self.note(thread_time() - began)
        return mask


class SlowLane:
    def __init__(self) -> None:
        self.resting_ids: set[int] = set()  # Requests whose next mask is not ready.
        self._pool = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="stoker-mask")

    def start(self, request_id: int, matcher: LLMatcher, pace: Pace) -> Future[bytes]:
        mask = self._pool.submit(pace.compute_mask, matcher)
        mask.add_done_callback(lambda _: self.resting_ids.discard(request_id))
        return mask

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
