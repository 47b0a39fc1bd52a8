"""One of two ranks that check the fused all-reduce on one card: `python -m ... STORE RANK`."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist

from stoker.core.layout import Layout, Place
from stoker.core.logs import show_logs
from stoker.ops.operands import Norm
from stoker.parallel.fused_reducing import FusedReducer, checked_reducer, symmetric_buffers
from stoker.parallel.mesh import Mesh
from stoker.parallel.reducing import Reducer, Term
from stoker.worker.device import make_ops
from stoker.worker.graphs import Graphs

show_logs()
rank, device, width = int(sys.argv[2]), torch.device("cuda", 0), 8192
store, place = dist.FileStore(sys.argv[1], -1), Place(Layout(2), rank)
mesh, ops = (
    Mesh.connect(place, device, store, "127.0.0.1", lambda: None),
    make_ops(device, torch.bfloat16),
)
allocate = partial(symmetric_buffers, mesh.neighbours, device)
make = partial(FusedReducer, mesh.stage, ops, width, allocate)
fused = checked_reducer(mesh.stage, mesh.neighbours, ops, width, make)
assert isinstance(fused, FusedReducer), "it fell back, for the reason above"

term, residual, out = torch.zeros(3, 4, width, dtype=ops.dtype, device=device)
norm, graphs = Norm(torch.ones_like(term[0]), 1e-5), Graphs()


def work():
    out.copy_(fused.add_norm(Term(term), residual, norm)[0])


graphs.rehearse(work)
graphs.capture("fused", work)
torch.manual_seed(rank)
for _ in range(3):
    term.normal_()
    wanted, _ = Reducer(mesh.stage, ops).add_norm(Term(term.clone()), residual.clone(), norm)
    graphs.replay("fused")
    torch.testing.assert_close(out, wanted, atol=0.05, rtol=0.02)
    assert torch.equal(*mesh.stage.all_gather(out))
os._exit(0)
