"""Compiles grammars on other threads, and holds their requests back meanwhile."""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache, lru_cache
from threading import Lock

from llguidance import LLMatcher, LLParserLimits

from stoker.core.request import Finish, Request
from stoker.guides.dead_ends import matches_nothing
from stoker.guides.slow_lane import Pace, SlowLane
from stoker.guides.vocabulary import Vocabulary

_NUM_THREADS = 4
_NUM_CACHED = 64


@dataclass(slots=True)
class Compiled:
    vocabulary: Vocabulary
    slow_lane: SlowLane
    matcher: LLMatcher | None = None  # At the grammar's start. Each sequence takes a copy.
    first_mask: Future[bytes] | None = None
    pace: Pace = field(default_factory=Pace)


class Compiler:
    def __init__(self, vocab_size: int) -> None:
        pool = self._pool = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="stoker-grammar")
        lane = self.slow_lane = SlowLane()
        load, loading = cache(lambda folder: Vocabulary(folder, vocab_size)), Lock()

        def build(folder: str, grammar: str | None) -> Compiled:
            with loading:
                vocabulary = load(folder)
            if grammar is None:
                return Compiled(vocabulary, lane)
            matcher, first_mask, pace = _matcher(vocabulary, grammar), Future[bytes](), Pace()
            first_mask.set_result(pace.compute_mask(matcher))
            if matcher.is_error():
                raise ValueError(f"The grammar cannot be enforced: {problem_of(matcher)}")
            return Compiled(vocabulary, lane, matcher, first_mask, pace)

        self._start = lru_cache(_NUM_CACHED)(lambda *key: pool.submit(build, *key))
        self._held: dict[Future[Compiled], dict[int, Request]] = {}
        self._cancelled: list[Finish] = []

    @property
    def has_work(self) -> bool:
        return bool(self._held or self._cancelled)

    @property
    def request_ids(self) -> list[int]:
        return [request_id for requests in self._held.values() for request_id in requests]

    def hold(self, requests: Iterable[Request]) -> list[Request]:
        """Returns those that have nothing to compile."""
        plain = []
        for request in requests:
            if (rules := request.rules) is None or rules.tokenizer_folder is None:
                plain.append(request)
            else:
                compiling = self._start(rules.tokenizer_folder, rules.grammar)
                self._held.setdefault(compiling, {})[request.id] = request
        return plain

    def cancel(self, request_ids: list[int]) -> None:
        for compiling, requests in list(self._held.items()):
            self._cancelled += [
                Finish(request_id, "cancelled")
                for request_id in request_ids
                if requests.pop(request_id, None)
            ]
            if not requests:
                del self._held[compiling]

    def release(self, wait_seconds: float) -> tuple[list[Request], list[Finish]]:
        """The requests that can now run, and the ends of those that never will."""
        ready: list[Request] = []
        finishes, self._cancelled = self._cancelled, []
        for compiling in wait(self._held, wait_seconds, FIRST_COMPLETED).done:
            requests = self._held.pop(compiling)
            if error := compiling.exception():
                finishes += [Finish(each, "error", error=str(error)) for each in requests]
                continue
            for request in requests.values():
                assert request.rules is not None
                request.rules.compiled = compiling.result()
                ready.append(request)
        return ready, finishes

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self.slow_lane.close()


def problem_of(matcher: LLMatcher) -> str:
    problem = matcher.get_error().removesuffix("\n<non-verbose/>")
    if "symbols.len()" in problem:  # A panic, with its backtrace.
        return "it has too many rules. Make it smaller."
    return problem.replace("NoExtensionBias", "no token of this model's can come next.")


def _matcher(vocabulary: Vocabulary, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary.for_matchers, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise ValueError(f"The grammar does not fit this model: {problem_of(matcher)}")
    if matches_nothing(matcher, vocabulary.pieces):
        raise ValueError("No text matches the grammar.")
    return matcher
