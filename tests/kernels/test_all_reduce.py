"""The fused all-reduce, with ranks that take turns. `tests/gpu` has ranks that run at once."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch

from tests.support.kernels import TOLERANCE, randn

# isort: split
from stoker.core.layout import Layout
from stoker.ops.cuda.kernels import all_reduce
from stoker.ops.cuda.trials import relative_error
from stoker.ops.operands import Norm
from stoker.ops.reference import ReferenceOps
from stoker.parallel.fused_reducing import FusedReducer, checked_reducer
from stoker.parallel.groups import Group
from stoker.parallel.reducing import Reducer, Term
from tests.support.ranks import on_each_rank

WIDTH = 48


def test_the_last_rank_to_arrive_finds_the_whole_sum(ops, monkeypatch):
    if ops.device.type == "cpu":
        monkeypatch.setattr(all_reduce, "_SPINS", 2)
    buffers = []

    def allocate(num_words):
        while len(buffers) < 3:
            buffers.append(torch.zeros(num_words, dtype=torch.int32, device=ops.device))
        return buffers

    reducers = [FusedReducer(Group(rank, 3), ops, WIDTH, allocate) for rank in range(3)]
    norm = Norm(randn(ops, WIDTH), 1e-5, randn(ops, WIDTH), centered=True)
    for call, tokens in enumerate((2, 1, 3, 3)):
        terms, residual = randn(ops, 3, 2, tokens, WIDTH), randn(ops, tokens, WIDTH)
        for rank in ((call + turn) % 3 for turn in range(3)):
            reducers[rank].close()  # Or the first two would wait for ever.
            got = reducers[rank].add_norm(Term(terms[rank]), residual.clone(), norm)
        reference = ReferenceOps(ops.device, ops.dtype)
        wanted = reference.add_norm(terms.flatten(0, 1).float(), residual, norm)
        assert max(map(relative_error, got, wanted)) < 2 * TOLERANCE[ops.dtype]


def test_it_compiles_to_a_release_and_a_wait_that_needs_no_barrier(pytestconfig):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_all_reduce"]
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
    before, _, after = json.loads(output.splitlines()[-1]).partition("atom.global.sys.release")
    assert "bar.sync" in before.rpartition("st.global.v4")[2]
    # Warps see a flag at different times, so one barrier in the loop could hang them.
    loop, _, rest = after[after.index("ld.volatile") :].partition("bar.sync")
    assert loop.count("ld.volatile") == 2 and rest.count("ld.volatile.global.v4") >= 4


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(None, None), ("set-up", "cannot be set up: no NVLink"), ("results", "differ from NCCL's")],
)
def test_all_ranks_fall_back_if_one_finds_a_fault(fault, reason, caplog):
    class Candidate(Reducer):
        def add_norm(self, term, residual, norm):
            x, residual = super().add_norm(term, residual, norm)
            return x * (1 + (fault == "results" and self._group.rank == 1)), residual

    def work(mesh):
        def make():
            if fault == "set-up" and mesh.place.rank == 1:
                raise RuntimeError("no NVLink")
            return Candidate(mesh.stage, ops)

        ops = ReferenceOps(torch.device("cpu"), torch.float32)
        return type(checked_reducer(mesh.stage, mesh.everyone, ops, WIDTH, make))

    with caplog.at_level(logging.WARNING):
        assert on_each_rank(Layout(2), work) == [Reducer if fault else Candidate] * 2
    assert [reason in message for message in caplog.messages] == [True] * 2 * bool(fault)
