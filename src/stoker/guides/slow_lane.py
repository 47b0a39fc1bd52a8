"""Keeps grammars whose masks take long from delaying other sequences.

Once one of a grammar's masks has been slow, its sequences get their masks from other threads, and
sit out the steps that are planned meanwhile.
"""

from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher

SLOW_SECONDS = 0.008  # Of one thread's time. Most masks take a hundredth of this.

_NUM_THREADS = 2


class SlowLane:
    def __init__(self) -> None:
        self.resting_ids: set[int] = set()  # Requests whose next mask is not ready.
        self._pool = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="stoker-mask")

    def start(self, request_id: int, matcher: LLMatcher) -> Future[bytes]:
        mask = self._pool.submit(matcher.compute_bitmask)
        mask.add_done_callback(lambda _: self.resting_ids.discard(request_id))
        return mask

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
