"""Who runs when: nobody blocks or starves, and stated lengths pack the cache."""

from functools import partial

import numpy as np
import pytest

from stoker.core.request import Request
from stoker.core.status import PoolSize
from stoker.scheduler.forecast import Forecast, OutputHistory
from tests.support.fake_worker import CountingWorker, Transcript, fake_engine

both_policies = pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])


def counting_engine(**settings):
    return fake_engine(worker_class=CountingWorker, reuse=False, **settings)


@both_policies
@pytest.mark.parametrize("max_tokens", [None, 4000, 10**9])
@pytest.mark.parametrize("num_contexts", [1, 4])
def test_endless_requests_do_not_block_a_short_one(policy, max_tokens, num_contexts):
    engine, _ = counting_engine(
        num_pages=256 * num_contexts,
        page_size=16,
        max_batch_size=64,
        max_num_tokens=256,
        max_seq_len=4096,
        policy=policy,
    )
    transcript = Transcript(engine)
    engine.submit([Request(index, [1] * 20, max_tokens) for index in range(40)])
    for _ in range(10):
        transcript.step()
    transcript.run([Request(99, [2] * 8, max_tokens=8)], until=99, max_steps=25)
    assert list(transcript.finishes) == [99]


def test_no_evict_runs_more_than_the_sum_of_maxima():
    engine, _ = counting_engine(
        num_pages=512, page_size=16, max_seq_len=4096, policy="guaranteed_no_evict"
    )
    transcript = Transcript(engine)
    transcript.run([Request(index, [1] * 4, stop_ids=[0]) for index in range(8)], until=0)
    assert len(transcript.finishes) == 8


@both_policies
def test_short_prompts_pass_a_long_one_that_still_advances(policy):
    engine, _ = counting_engine(
        num_pages=1000, max_batch_size=16, max_num_tokens=32, max_seq_len=1000, policy=policy
    )
    transcript = Transcript(engine)
    engine.submit([Request(0, [1] * 800, max_tokens=1)])
    while 0 not in transcript.finishes:
        transcript.step()
        engine.submit([Request(transcript.num_steps, [2] * 12, max_tokens=1)])
    assert len(transcript.finishes) >= transcript.num_steps - 3
    assert transcript.num_steps <= 800 / 16 + 1


@both_policies
def test_a_stream_of_short_requests_cannot_starve_one_that_needs_the_whole_cache(policy):
    engine, _ = counting_engine(num_pages=32, max_seq_len=128, policy=policy)
    transcript = Transcript(engine)
    while -1 not in transcript.finishes:
        if transcript.num_steps == 5:
            engine.submit([Request(-1, [1] * 120, max_tokens=4)])
        if transcript.num_steps % 2 == 0:
            engine.submit([Request(transcript.num_steps, [2] * 4, max_tokens=10)])
        transcript.step()
        assert transcript.num_steps < 50


@both_policies
@pytest.mark.parametrize(("prompt_length", "max_tokens"), [(250, 250), (512, 32), (2000, 200)])
def test_stated_lengths_fill_the_cache_without_pauses(policy, prompt_length, max_tokens):
    num_pages = 8192
    engine, worker = counting_engine(
        num_pages=num_pages,
        page_size=16,
        max_batch_size=1024,
        max_num_tokens=8192,
        max_seq_len=8192,
        policy=policy,
        device="cuda:0",
    )
    num_requests = 4 * num_pages * 16 // (prompt_length + max_tokens)
    engine.submit([Request(i, [1] * prompt_length, max_tokens) for i in range(num_requests)])
    used_pages = []
    while engine.has_work:
        engine.step()
        used_pages.append(engine.stats().num_used_pages)
    steady = slice(len(used_pages) // 3, len(used_pages) // 2)
    assert engine.stats().total_pauses == 0
    assert np.mean(used_pages[steady]) > 0.95 * num_pages
    assert np.mean(np.array(worker.step_sizes[steady]) % 128 == 0) > 0.9


def test_a_burst_that_fits_is_not_paced():
    engine, worker = counting_engine(
        num_pages=4096, page_size=16, max_batch_size=64, max_num_tokens=2048, max_seq_len=1024
    )
    Transcript(engine).run([Request(index, [1] * 200, max_tokens=500) for index in range(64)])
    assert worker.step_sizes[:6] == [2048] * 6


def test_a_short_request_does_not_wait_for_the_pace_of_long_ones():
    engine, _ = counting_engine(
        num_pages=4096, page_size=16, max_batch_size=128, max_num_tokens=512, max_seq_len=4096
    )
    engine.submit([Request(index, [1] * 20, max_tokens=2000) for index in range(100)])
    transcript = Transcript(engine)
    for _ in range(10):
        transcript.step()
    assert engine.stats().num_running < 16
    transcript.run([Request(-1, [2] * 8, max_tokens=8)], until=-1, max_steps=25)
    assert list(transcript.finishes) == [-1]


def test_forecast_equals_a_step_by_step_count():
    rng = np.random.default_rng(0)
    for page_size in [1, 4, 16] * 20:
        lengths, remaining = rng.integers(1, 50, 7), rng.integers(1, 50, 7)
        delays = rng.integers(0, 4, 7)
        held = -(-lengths // page_size)
        used, most_each = np.zeros(64, int), int(rng.choice([0, 2, 5]))
        for length, delay, count in zip(lengths, delays, remaining, strict=True):
            positions = [length] * delay + list(range(length, length + count))
            positions.append(positions[-1])  # Its last step is still in flight.
            used[: len(positions)] += (-(-np.array(positions) // page_size)).clip(
                max=most_each or None
            )
        peak = used[: len(positions)].max()

        forecast_for = partial(
            Forecast,
            page_size=page_size,
            min_used=0,
            lengths=lengths[:-1],
            delays=delays[:-1],
            remaining=remaining[:-1],
            num_held=held[:-1],
            num_borrowed=np.zeros(6, int),
        )
        last = {"length": length, "delay": delay, "remaining": count, "num_borrowed": 0}
        assert forecast_for(PoolSize(peak - 1, most_each)).use_with(**last) is None
        assert forecast_for(PoolSize(peak, most_each)).use_with(**last).max() == peak


def test_guesses_follow_the_outputs_that_went_further():
    history = OutputHistory()
    for length in [10, 100] * 200:
        history.record(length)
    arrivals = np.arange(50)
    assert set(history.guess_remaining(np.full(50, 0), arrivals)) == {10, 100}
    assert set(history.guess_remaining(np.full(50, 10), arrivals)) == {90}
    assert set(history.guess_remaining(np.full(50, 300), arrivals)) == {300}
