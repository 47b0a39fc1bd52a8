"""The loop on its own thread: waking, closing and failing."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from stoker.core.errors import EngineError
from stoker.core.request import Request
from stoker.engine.thread import EngineThread
from tests.support.fake_worker import CountingWorker, FakeWorker, fake_engine, plain_output

ENDLESS = {"num_pages": 2**16, "page_size": 128, "max_seq_len": 2**23}


def start(**settings):
    engine, worker = fake_engine(**settings)
    events = SimpleQueue()
    return EngineThread(engine, events.put, events.put), worker, events


def gather(events, num_requests):
    tokens, reasons = {}, {}
    while len(reasons) < num_requests:
        deltas = events.get(timeout=60)
        for request_id, token in zip(deltas.request_ids, deltas.token_ids, strict=True):
            tokens.setdefault(request_id, []).append(token)
        reasons |= {finish.request_id: finish.reason for finish in deltas.finishes}
    return tokens, reasons


def test_serves_many_threads_and_wakes_after_idling():
    thread, worker, events = start()
    for _ in range(2):
        requests = [Request(index, [index % 5] * 6, max_tokens=9) for index in range(20)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(thread.submit, [[request] for request in requests]))
        tokens, _ = gather(events, len(requests))
        assert tokens == {request.id: plain_output(request, 64)[0] for request in requests}
    assert thread.stats().total_output_tokens == 2 * 20 * 9
    thread.close()
    assert worker.closed


def test_cancel_and_close_finish_what_is_running():
    thread, _, events = start(worker_class=CountingWorker, **ENDLESS)
    thread.submit([Request(0, [1]), Request(1, [1])])
    thread.cancel([0, 77])
    assert gather(events, 1)[1] == {0: "cancelled"}
    thread.close()
    thread.close()
    assert gather(events, 1)[1] == {1: "cancelled"}
    with pytest.raises(EngineError, match="shut down"):
        thread.submit([Request(2, [1])])


def test_a_callback_may_close():
    engine, worker = fake_engine(worker_class=CountingWorker, **ENDLESS)
    closed, failures = threading.Event(), []
    thread = EngineThread(engine, lambda _: (thread.close(), closed.set()), failures.append)
    thread.submit([Request(0, [1])])
    assert closed.wait(60)
    thread.close()
    assert worker.closed and not failures


def test_a_failure_is_reported_once_and_refuses_later_requests():
    class BrokenWorker(FakeWorker):
        def collect(self):
            raise RuntimeError("device lost")

    thread, worker, events = start(worker_class=BrokenWorker)
    thread.submit([Request(0, [1], max_tokens=4)])
    assert str(events.get(timeout=60)) == "device lost"
    with pytest.raises(EngineError, match="device lost"):
        thread.submit([Request(1, [1])])
    thread.close()
    assert worker.closed and events.empty()


def test_a_busy_thread_lets_the_interpreter_exit(pytestconfig):
    code = f"""
from stoker.core.request import Request
from stoker.engine.thread import EngineThread
from tests.support.fake_worker import CountingWorker, fake_engine
engine, _ = fake_engine(worker_class=CountingWorker, **{ENDLESS})
report = lambda deltas: [print(finish.reason) for finish in deltas.finishes]
EngineThread(engine, report, print).submit([Request(0, [1])])
"""
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath) == "cancelled\n"
