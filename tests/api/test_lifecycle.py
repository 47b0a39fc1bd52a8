"""Waiting, cancelling and failing, with the real loop over a worker that has no model."""

import asyncio
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stoker import LLM, EngineError, RequestError, SamplingParams
from stoker.core.request import Request
from tests.support.fake_worker import CountingWorker, FakeWorker, fake_engine, plain_output
from tests.support.folders import edit_json

ENDLESS = SamplingParams(max_tokens=None)


class SlowWorker(CountingWorker):
    error = None

    def collect(self):
        time.sleep(0.002)
        if self.error:
            raise self.error
        return super().collect()


@pytest.fixture
def start(tmp_path, monkeypatch):
    edit_json(tmp_path / "config.json")

    def run(worker_class=SlowWorker):
        engine, worker = fake_engine(
            worker_class=worker_class, num_pages=2048, page_size=64, max_seq_len=20_000
        )
        monkeypatch.setattr("stoker.engine.startup.start_engine", lambda config: engine)
        return LLM(tmp_path, skip_tokenizer_init=True), worker

    return run


def expected_ids(prompt, max_tokens):
    return plain_output(Request(0, prompt, max_tokens), 64)[0]


def wait_until_idle(llm):
    deadline = time.monotonic() + 5
    while llm.stats().num_running + llm.stats().num_waiting:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_every_form_of_prompt(start):
    llm, _ = start(FakeWorker)
    expected = expected_ids([1, 2], 32)
    for single in ([1, 2], (1, 2), np.array([1, 2]), {"prompt_token_ids": [1, 2]}):
        assert llm.generate(single).outputs[0].token_ids == expected
        assert [r.outputs[0].token_ids for r in llm.generate([single])] == [expected]
    assert len(llm.generate(np.ones((3, 2), np.int64))) == 3
    assert llm.generate([]) == []
    for bad in ("text", b"bytes", None, [[1], 2], {"ids": [1]}):
        with pytest.raises(RequestError):
            llm.generate(bad)


def test_threads_share_one_llm(start):
    llm, _ = start(FakeWorker)
    prompts = [[a, b] for a in range(6) for b in range(6)]
    params = [SamplingParams(max_tokens=1 + i % 7) for i in range(len(prompts))]
    expected = [expected_ids(p, s.max_tokens) for p, s in zip(prompts, params, strict=True)]
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: llm.generate(prompts, params, use_tqdm=False), range(4)):
            assert [result.outputs[0].token_ids for result in results] == expected


def test_one_bad_prompt_runs_nothing(start):
    llm, worker = start()
    with pytest.raises(RequestError, match="Prompt 1"):
        llm.generate([[1], [99]])
    with pytest.raises(RequestError, match="2 prompts but 1 sampling_params"):
        llm.generate([[1], [2]], [ENDLESS])
    assert worker.step_sizes == []


def test_progress_and_timings(start, capsys):
    llm, _ = start()
    before = time.perf_counter()
    metrics = llm.generate([[1], [2]])[0].metrics
    assert before < metrics.arrival_time < metrics.first_token_time < metrics.finish_time
    assert "2/2" in capsys.readouterr().err
    llm.generate([[1]], use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_a_stream_holds_still_between_iterations(start):
    llm, _ = start()
    seen = []
    for result in llm.generate_async([1], streaming=True):
        output = result.outputs[0]
        time.sleep(0.005)
        seen += output.token_ids_diff
        assert seen == output.token_ids
        assert result.finished == (len(seen) == 32) == (output.finish_reason == "length")
    assert len(seen) == 32


def test_timeout_then_abort(start):
    llm, _ = start()
    result = llm.generate_async([1], ENDLESS)
    with pytest.raises(TimeoutError):
        result.result(timeout=0.02)
    assert not result.finished
    result.abort()
    assert result.result(timeout=5).outputs[0].finish_reason == "cancelled"


def test_asyncio(start):
    llm, _ = start()

    async def main():
        whole = await llm.generate_async([1])
        stream = llm.generate_async([1], streaming=True)
        diffs = [result.outputs[0].token_ids_diff async for result in stream]
        assert len(diffs) > 1
        assert [i for diff in diffs for i in diff] == whole.outputs[0].token_ids
        endless = llm.generate_async([1], ENDLESS)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endless.aresult(), 0.02)
        assert (await endless.aresult()).outputs[0].finish_reason == "cancelled"
        assert llm.generate([1]).finished  # As in a notebook, whose event loop is running.

    asyncio.run(main())


@pytest.mark.parametrize("use_tqdm", [True, False])
def test_ctrl_c_cancels_and_leaves_the_llm_usable(start, use_tqdm):
    llm, _ = start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1]] * 20, ENDLESS, use_tqdm=use_tqdm)
    signal.signal(signal.SIGINT, previous)
    wait_until_idle(llm)
    assert len(llm.generate([1]).outputs[0].token_ids) == 32


def test_an_engine_failure_reaches_every_waiter(start):
    llm, worker = start()
    stream = llm.generate_async([1], ENDLESS, streaming=True)
    threading.Timer(0.05, setattr, (worker, "error", RuntimeError("out of luck"))).start()
    for wait in (lambda: llm.generate([1], ENDLESS), stream.result, lambda: list(stream)):
        with pytest.raises(EngineError, match="out of luck"):
            wait()
    with pytest.raises(EngineError, match="out of luck"):
        llm.generate_async([1])


def test_shutdown_cancels_and_refuses(start):
    llm, worker = start()
    with llm:
        result = llm.generate_async([1], ENDLESS)
    assert worker.closed
    assert result.result(timeout=5).outputs[0].finish_reason == "cancelled"
    with pytest.raises(EngineError, match="shut down"):
        llm.generate([1])
    llm.shutdown()


def test_results_do_not_keep_a_dropped_llm_alive(start, monkeypatch):
    llm, worker = start()
    result, reference = llm.generate([1]), weakref.ref(worker)
    monkeypatch.undo()
    del llm, worker
    gc.collect()
    assert reference() is None
    assert len(result.outputs[0].token_ids) == 32
