import numpy as np
import pytest
import torch

from tests.support.kernels import DEVICE, make_ops

# isort: split
from stoker.core.request import Request, Sampler
from stoker.ops.operands import SlotTables
from stoker.ops.reference import ReferenceOps
from stoker.ops.sampling import pack_settings

PAGE = 4


def random_sampler(random, vocab_size):
    def maybe(*values):
        return values[random.integers(len(values))]

    return Sampler(
        temperature=maybe(0.0, 0.05, 0.8, 1.0, 5.0),
        top_k=maybe(0, 0, 2, 50, vocab_size - 5),
        top_p=maybe(1.0, 0.95, 0.3, 1e-6),
        min_p=maybe(0.0, 0.0, 0.1, 1.0),
        repetition_penalty=maybe(1.0, 1.0, 0.5, 1.7),
        presence_penalty=maybe(0.0, 0.0, 1.5),
        frequency_penalty=maybe(0.0, 0.0, -0.7, 0.3),
        seed=int(random.integers(2**64, dtype=np.uint64)),
        min_tokens=maybe(0, 20),
    )


def sample_with(ops, logits, requests, histories, nan_marks=None):
    def ints(values):
        return torch.tensor(np.array(values), dtype=torch.int32, device=DEVICE)

    rows, length = len(requests), len(histories[0])
    pages = np.random.default_rng(0).permutation(rows * length // PAGE)
    history = np.empty((len(pages), PAGE), np.int32)
    history[pages] = np.reshape(histories, (-1, PAGE))
    settings = ints(pack_settings(requests))
    tables = SlotTables(ints(pages.reshape(rows, -1)), ints(history), ints([0] * rows), settings)
    out, logits = ints([-1] * rows), logits.clone()
    ops.sample(logits, ints(range(rows)), ints([length - 2] * rows), tables, out, nan_marks)
    assert torch.equal(out, tables.last_sampled)
    return out.tolist(), logits


@pytest.mark.parametrize(("rows", "vocab_size"), [(4, 9001), (60, 2500), (300, 128256)])
def test_the_kernels_draw_the_references_tokens(rows, vocab_size):
    if rows > 100 and DEVICE.type == "cpu":
        pytest.skip("too slow for the interpreter")
    random = np.random.default_rng(rows)
    logits = torch.tensor(random.normal(0, 3, (rows, vocab_size)), dtype=torch.float32).to(DEVICE)
    logits[::3] = logits[::3].round()  # Ties.
    likely = logits.topk(12).indices.cpu().numpy()
    histories = [random.choice(ids, 24).tolist() for ids in likely]
    requests = [
        Request(0, history[:9], None, random_sampler(random, vocab_size), ids[:2].tolist())
        for history, ids in zip(histories, likely, strict=True)
    ]
    ops = make_ops(torch.float32)
    reference = ReferenceOps(DEVICE, torch.float32)
    wanted, _ = sample_with(reference, logits, requests, histories)
    for _ in range(2):  # The second pass finds the counts that the first left behind.
        assert sample_with(ops, logits, requests, histories)[0] == wanted


@pytest.mark.parametrize("vocab_size", [64, 4133])
def test_masks(vocab_size):
    logits = torch.randn(5, vocab_size, device=DEVICE)
    logits[3, ::2], logits[3, ::3] = -torch.inf, torch.nan
    rows = torch.tensor([3, 0, 1], dtype=torch.int32, device=DEVICE)
    picks = torch.tensor([0, 1, 0], dtype=torch.int32, device=DEVICE)
    masks = torch.randint(-(2**31), 2**31, (2, vocab_size // 32 + 1), device=DEVICE).int()
    wanted = logits.clone()
    ReferenceOps(DEVICE, torch.float32).mask_logits(wanted, rows, picks, masks)
    make_ops(torch.float32).mask_logits(logits, rows, picks, masks)
    assert torch.equal(logits, wanted)
    assert logits[3, :32].isfinite().tolist() == [
        bool(masks[0, 0].item() >> i & 1) for i in range(32)
    ]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_an_id_in_the_vocabulary(value):
    logits = torch.randn(4, 300, device=DEVICE)
    logits[:2], logits[2:, ::7] = value, value
    samplers = [Sampler(), Sampler(temperature=1.0, top_k=5, top_p=0.5)] * 2
    requests = [Request(0, [1], None, sampler) for sampler in samplers]
    tokens, _ = sample_with(make_ops(torch.float32), logits, requests, [[1] * 4] * 4)
    assert all(0 <= token < 300 for token in tokens)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_with_a_nan_is_marked(temperature):
    logits = torch.randn(4, 9001, device=DEVICE)
    logits[1, 8500], logits[2], logits[3, 7] = torch.nan, torch.nan, torch.inf
    requests = [Request(0, [1], 9, Sampler(temperature=temperature, seed=0))] * 4
    for ops in (make_ops(torch.float32), ReferenceOps(DEVICE, torch.float32)):
        marks = torch.zeros(4, dtype=torch.int32, pin_memory=DEVICE.type == "cuda")
        tokens, _ = sample_with(ops, logits, requests, [[1] * PAGE] * 4, marks)
        assert (tokens[1:], marks.tolist()) == ([8500, 0, 7], [0, 2, 3, 0])
