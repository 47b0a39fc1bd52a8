"""The order of the loop's work, and how requests end."""

import subprocess
import sys
from contextlib import nullcontext

import pytest

from stoker.core.request import Request
from tests.support.fake_worker import FakeWorker, Transcript, fake_engine, plain_output


class TracingWorker(FakeWorker):
    def __init__(self, *args):
        super().__init__(*args)
        self.phases = []

    def trace(self, name):
        self.phases.append(name)
        return nullcontext()


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        (True, "plan launch plan launch collect commit plan collect commit"),
        (False, "plan launch collect commit plan launch collect commit"),
    ],
)
def test_overlap_launches_the_next_step_before_collecting(overlap, expected):
    engine, worker = fake_engine(overlap=overlap, worker_class=TracingWorker)
    Transcript(engine).run([Request(0, [1, 2], max_tokens=2)])
    assert worker.phases == expected.split()


def test_a_stop_is_delivered_and_the_token_after_it_dropped():
    tokens, _ = plain_output(Request(0, [1, 2], max_tokens=1), 64)
    engine, worker = fake_engine()
    transcript = Transcript(engine).run([Request(0, [1, 2], stop_ids=tokens)])
    assert transcript.result(0) == (tokens, "stop")
    assert worker.step_sizes == [2, 1]


@pytest.mark.parametrize("max_tokens", [None, 11, 12])
def test_output_ends_at_the_edge_of_the_context(max_tokens):
    engine, _ = fake_engine(max_seq_len=32)
    tokens, reason = Transcript(engine).run([Request(0, [1] * 21, max_tokens)]).result(0)
    assert (len(tokens), reason) == (11, "length")


def test_a_request_with_nothing_left_to_generate_just_finishes():
    engine, worker = fake_engine()
    transcript = Transcript(engine).run([Request(0, [1], max_tokens=2, output_ids=[3, 4])])
    assert transcript.result(0) == ([], "length")
    assert worker.step_sizes == []


def test_without_chunking_a_prompt_is_one_row():
    engine, worker = fake_engine(chunk=False, max_num_tokens=64)
    Transcript(engine).run([Request(index, [index] * 40, max_tokens=3) for index in range(3)])
    assert {length for plan in worker.plans for length in plan.lengths} == {1, 40}


def test_the_loop_imports_no_tensor_library():
    code = "import sys, stoker.engine.thread, stoker.engine.startup; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
