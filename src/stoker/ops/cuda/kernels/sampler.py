"""The sampler. It follows `stoker.ops.sampling`, in a few passes over each row and with no sort.

Top-k searches for its threshold by counting. Top-p needs none: draw, then weigh the tokens above
the winner, and if they already fill the nucleus, draw again among them. The noise is the same each
time, so the result is the one that sorting would give.
"""

import triton
import triton.language as tl

from stoker.core.request import MAX_STOP_IDS
from stoker.ops import sampling
from stoker.ops.cuda.kernels.common import LOG2_E, Pointer, Tensor, await_inputs

TEMPERATURE = tl.constexpr(sampling.TEMPERATURE)
TOP_P = tl.constexpr(sampling.TOP_P)
MIN_P = tl.constexpr(sampling.MIN_P)
REPETITION = tl.constexpr(sampling.REPETITION)
PRESENCE = tl.constexpr(sampling.PRESENCE)
FREQUENCY = tl.constexpr(sampling.FREQUENCY)
TOP_K = tl.constexpr(sampling.TOP_K)
SEED_LOW = tl.constexpr(sampling.SEED_LOW)
SEED_HIGH = tl.constexpr(sampling.SEED_HIGH)
PROMPT_LEN = tl.constexpr(sampling.PROMPT_LEN)
MIN_TOKENS = tl.constexpr(sampling.MIN_TOKENS)
NUM_STOP_IDS = tl.constexpr(sampling.NUM_STOP_IDS)
STOP_IDS = tl.constexpr(sampling.STOP_IDS)
NUM_SETTINGS = tl.constexpr(sampling.NUM_SETTINGS)
GOLDEN = tl.constexpr(sampling.GOLDEN)
MIX_FIRST = tl.constexpr(sampling.MIX_FIRST)
MIX_SECOND = tl.constexpr(sampling.MIX_SECOND)
MAX_BANNED = tl.constexpr(MAX_STOP_IDS)
INF = tl.constexpr(float("inf"))
LOWEST_ALLOWED = tl.constexpr(sampling.LOWEST_ALLOWED)
IN_PROMPT = tl.constexpr(1 << 30)


@triton.jit
def _number(settings: Pointer, column: tl.constexpr) -> Tensor:
    return tl.load(settings + column).to(tl.float32, bitcast=True)


@triton.jit
def apply_masks(
    logits: Pointer,
    rows: Pointer,
    picks: Pointer,
    masks: Pointer,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = logits + tl.load(rows + index).to(tl.int64) * VOCAB + ids
    words = tl.load(masks + tl.load(picks + index) * (VOCAB // 32 + 1) + ids // 32, ids < VOCAB)
    x = tl.load(scores, ids < VOCAB)
    x = tl.where(x > LOWEST_ALLOWED, x, LOWEST_ALLOWED)
    tl.store(scores, tl.where(words >> ids % 32 & 1 != 0, x, -INF), ids < VOCAB)


@triton.jit
def _history(
    history: Pointer, pages: Pointer, at: Tensor, length: Tensor, PAGE: tl.constexpr
) -> Tensor:
    page = tl.load(pages + at // PAGE, at < length, 0)
    return tl.load(history + page * PAGE + at % PAGE, at < length, 0)


@triton.jit(do_not_specialize=["num_rows", "table_width"])
def penalize(
    logits: Pointer,
    slots: Pointer,
    positions: Pointer,
    all_settings: Pointer,
    page_table: Pointer,
    history: Pointer,
    all_counts: Pointer,  # [programs, VOCAB]: zero before and after
    num_rows: int,
    table_width: int,
    VOCAB: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    counts = all_counts + tl.program_id(0) * VOCAB
    await_inputs(HOPPER)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        slot, length = tl.load(slots + row), tl.load(positions + row) + 1
        if slot >= 0:
            settings, pages = all_settings + slot * NUM_SETTINGS, page_table + slot * table_width
            scores = logits + tl.cast(row, tl.int64) * VOCAB
            repetition, presence = _number(settings, REPETITION), _number(settings, PRESENCE)
            frequency, prompt_len = _number(settings, FREQUENCY), tl.load(settings + PROMPT_LEN)
            min_tokens = tl.load(settings + MIN_TOKENS)
            if (repetition != 1) | (presence != 0) | (frequency != 0):
                begin = tl.where(repetition != 1, 0, prompt_len)
                for first in range(begin, length, BLOCK):
                    at = first + tl.arange(0, BLOCK)
                    ids = _history(history, pages, at, length, PAGE)
                    tl.atomic_or(counts + ids, IN_PROMPT, at < prompt_len, sem="relaxed")
                    is_output = (at >= prompt_len) & (at < length)
                    tl.atomic_add(counts + ids, 1, is_output, sem="relaxed")
                tl.debug_barrier()
                for first in range(begin, length, BLOCK):
                    at = first + tl.arange(0, BLOCK)
                    ids = _history(history, pages, at, length, PAGE)
                    # Of all the places that hold a token, one takes its count and applies it.
                    count = tl.atomic_xchg(counts + ids, 0, at < length, sem="relaxed")
                    taken = (at < length) & (count != 0)
                    x = tl.load(scores + ids, taken, 0.0)
                    x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
                    count %= IN_PROMPT
                    x -= tl.where(count > 0, presence + frequency * count.to(tl.float32), 0.0)
                    tl.store(scores + ids, x, taken)
                tl.debug_barrier()
            if length - prompt_len < min_tokens:
                index = tl.arange(0, MAX_BANNED)
                banned = index < tl.load(settings + NUM_STOP_IDS)
                tl.store(scores + tl.load(settings + STOP_IDS + index), -INF, banned)


@triton.jit
def _mix(bits: Tensor, key: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST ^ key
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 16)


@triton.jit
def _log2(x: Tensor, HOPPER: tl.constexpr) -> Tensor:
    if HOPPER:
        x = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        x = tl.log2(x)
    return x


@triton.jit
def _gumbel(ids: Tensor, first: Tensor, second: Tensor, HOPPER: tl.constexpr) -> Tensor:
    """In base 2. Winners have a tiny `u`, where a series is more precise than log(1 - u)."""
    u = (_mix(ids.to(tl.uint32) * GOLDEN + first, second).to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25)))
    wait = tl.where(u < 1 / 32, series, _log2(tl.maximum(1 - u, 2.0**-24), HOPPER) * (-1 / LOG2_E))
    return -_log2(wait, HOPPER)


@triton.jit
def _winner(best: Tensor, ids: Tensor, VOCAB: tl.constexpr) -> Tensor:
    """The lowest id among equals; always inside the vocabulary, even after NaNs."""
    return tl.minimum(tl.min(tl.where(best == tl.max(best), ids, VOCAB)), VOCAB - 1)


@triton.jit
def _kth_largest(
    scores: Pointer, lane_best: Tensor, k: Tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Tensor:
    # The k-th largest of the lanes' maxima is a lower bound, and usually the answer or next to it.
    top = tl.max(lane_best)
    low, high = tl.full((), -1e30, tl.float32), tl.where(k <= BLOCK, top, -1e30)
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot < high, pivot, low)
        if tl.sum((lane_best > pivot).to(tl.int32)) >= k:
            low = tl.min(tl.where(lane_best > pivot, lane_best, INF))
        else:
            high = tl.max(tl.where(lane_best > pivot, -INF, lane_best))

    high, tries = top, 0
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((pivot < high) & (tries >= 3), pivot, low)
        counts = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
        for first in range(0, VOCAB, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(scores + ids, ids < VOCAB, -INF)
            counts += (x > pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x > pivot, x, INF))
            below = tl.maximum(below, tl.where(x > pivot, -INF, x))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(below)))
        tries += 1
    return low


@triton.jit
def sample(
    logits: Pointer,
    slots: Pointer,
    positions: Pointer,
    all_settings: Pointer,
    last_sampled: Pointer,
    out: Pointer,
    nan_marks: Pointer,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    settings, scores = all_settings + tl.maximum(slot, 0) * NUM_SETTINGS, logits
    scores += row.to(tl.int64) * VOCAB
    temperature = _number(settings, TEMPERATURE)
    await_inputs(HOPPER)
    if slot < 0:
        return

    lanes = tl.arange(0, BLOCK)
    best, best_ids = tl.full((BLOCK,), -INF, tl.float32), lanes
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = tl.load(scores + first + lanes, first + lanes < VOCAB, -INF)
        x = tl.where(x != x, INF, x)
        best_ids = tl.where(x > best, first + lanes, best_ids)
        best = tl.where(x > best, x, best)
    token, top = _winner(best, best_ids, VOCAB), tl.max(best)
    if top == INF:
        first_top = tl.load(scores + token)
        tl.store(nan_marks + row, slot + 1, first_top != first_top)

    if (temperature > 0) & (tl.abs(top) < INF):
        gain, top_p = LOG2_E / temperature, _number(settings, TOP_P)
        top_k, kth = tl.load(settings + TOP_K), tl.full((), -INF, tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            kth = _kth_largest(scores, best, top_k, VOCAB, BLOCK)
        floor = tl.maximum(kth, top + tl.log2(_number(settings, MIN_P)) / gain)
        low, high = tl.load(settings + SEED_LOW), tl.load(settings + SEED_HIGH)
        low, high = low.to(tl.uint32), high.to(tl.uint32)
        step = (position + 1).to(tl.uint32) * GOLDEN
        first_key = _mix(_mix(low, high) + step, low)
        second_key = _mix(first_key + high, step)

        rejected, drawing = tl.full((), -INF, tl.float32), temperature > 0
        while drawing:
            best, mass = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.float32)
            for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
                x = tl.load(scores + first + lanes, first + lanes < VOCAB, -INF)
                scaled = (x - top) * gain
                mass += tl.where(x >= kth, tl.exp2(scaled), 0.0)
                noisy = scaled + _gumbel(first + lanes, first_key, second_key, HOPPER)
                leads = (noisy > best) & (x >= floor) & (x > rejected)
                best_ids = tl.where(leads, first + lanes, best_ids)
                best = tl.where(leads, noisy, best)
            token = _winner(best, best_ids, VOCAB)
            drawn = tl.load(scores + token)
            drawing = (top_p < 1) & (drawn < top) & (drawn > rejected)
            if drawing:
                nucleus, mass = top_p * tl.sum(mass), tl.zeros((BLOCK,), tl.float32)
                for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
                    x = tl.load(scores + first + lanes, first + lanes < VOCAB, -INF)
                    mass += tl.where(x > drawn, tl.exp2((x - top) * gain), 0.0)
                drawing = tl.sum(mass) >= nucleus
            rejected = drawn

    tl.store(out + row, token)
    tl.store(last_sampled + slot, token)
