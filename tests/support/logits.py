"""Logits from a worker, driven by plans made here instead of by the scheduler."""

import numpy as np
import torch

from stoker.checkpoint.peft import read_peft_folder
from stoker.checkpoint.weights import open_weight_file
from stoker.core.plan import Plan
from stoker.core.request import Request
from stoker.worker.startup import load_worker


def _plan(rows, ids, samples, page_size, adapter_loads):
    """Row `i` runs in slot `i`. All slots share the pages of one sequence."""
    starts, lengths = np.array(rows, np.int32).T
    pages = range(-(-len(ids) // page_size))
    updates = np.array([(s, p, p) for s in range(len(rows)) for p in pages], np.int32)
    return Plan(
        slots=np.arange(len(rows), dtype=np.int32),
        starts=starts,
        lengths=lengths,
        samples=np.full(len(rows), samples),
        token_ids=np.array([i for start, n in rows for i in ids[start : start + n]], np.int32),
        page_updates=updates,
        window_updates=updates,
        admitted=[(slot, Request(slot, list(ids))) for slot in range(len(rows))],
        adapter_loads=adapter_loads,
        adapter_units={slot: units for slot in range(len(rows)) for units, _ in adapter_loads},
    )


def prompt_plan(ids):
    """A whole prompt that fits one page."""
    return _plan([(0, len(ids))], ids, True, len(ids), [])


def worker_logits(worker, ids, last=None, adapter=None):
    """Of the `last` positions, or all: the prompt is cached, then each is redone as a decode.

    A state cannot go back, so with one those positions are computed only once, and in turn.
    """
    capacity, logits, first = worker.info.capacity, [], len(ids) - (last or len(ids))
    loads = []
    if adapter is not None:
        folder = read_peft_folder(adapter)
        loads = [
            ((0,), worker.adapters.banks.arrange(folder, open_weight_file(folder.weights_path)))
        ]
    end, batch = (first, 1) if capacity.num_snapshots else (len(ids), capacity.max_batch_size)
    for start in range(0, end, capacity.max_num_tokens):
        chunk = (start, min(capacity.max_num_tokens, end - start))
        worker.launch(_plan([chunk], ids, False, capacity.page_size, loads))
        worker.collect()
    for start in range(first, len(ids), batch):
        rows = [(i, 1) for i in range(start, min(start + batch, len(ids)))]
        worker.launch(_plan(rows, ids, True, capacity.page_size, loads))
        worker.collect()
        logits.append(worker.runner.logits[: len(rows)].to("cpu", copy=True))
    return torch.cat(logits)


def prompt_logits(config, ids, *make_ops):
    worker = load_worker(config, *make_ops)
    try:
        return worker_logits(worker, ids)
    finally:
        worker.close()
