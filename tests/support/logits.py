"""Logits from a worker, driven by plans made here instead of by the scheduler."""

import numpy as np
import torch

from stoker.core.plan import Plan
from stoker.core.request import Request
from stoker.worker.startup import load_worker


def _plan(rows, ids, samples, page_size):
    """Row `i` runs in slot `i`. All slots share the pages of one sequence."""
    starts, lengths = np.array(rows, np.int32).T
    pages = range(-(-len(ids) // page_size))
    return Plan(
        slots=np.arange(len(rows), dtype=np.int32),
        starts=starts,
        lengths=lengths,
        samples=np.full(len(rows), samples),
        token_ids=np.array([i for start, n in rows for i in ids[start : start + n]], np.int32),
        page_updates=np.array([(s, p, p) for s in range(len(rows)) for p in pages], np.int32),
        admitted=[(slot, Request(slot, list(ids))) for slot in range(len(rows))],
    )


def worker_logits(worker, ids, last=None):
    """Of the `last` positions, or all: the prompt is cached, then each is redone as a decode."""
    capacity, logits = worker.info.capacity, []
    for start in range(0, len(ids), capacity.max_num_tokens):
        chunk = (start, min(capacity.max_num_tokens, len(ids) - start))
        worker.launch(_plan([chunk], ids, False, capacity.page_size))
        worker.collect()
    for start in range(len(ids) - (last or len(ids)), len(ids), capacity.max_batch_size):
        rows = [(i, 1) for i in range(start, min(start + capacity.max_batch_size, len(ids)))]
        worker.launch(_plan(rows, ids, True, capacity.page_size))
        worker.collect()
        logits.append(worker.runner.logits[: len(rows)].to("cpu", copy=True))
    return torch.cat(logits)


def prompt_logits(config, ids):
    worker = load_worker(config)
    try:
        return worker_logits(worker, ids)
    finally:
        worker.close()
