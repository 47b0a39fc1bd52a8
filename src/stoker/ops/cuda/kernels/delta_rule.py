"""Gated DeltaNet, whose mathematics `ops.delta_rule` has.

Kernels take rows from a list that ends with -1. A row is: its first token in the step, its number
of tokens, its slot, and its first position. A row that begins a sequence starts from zeros.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor, await_inputs
from stoker.ops.delta_rule import KEY_EPS

_KEY_EPS = tl.constexpr(KEY_EPS)


@triton.jit
def convolve(
    inputs: Pointer,  # [tokens, STRIDE]
    filters: Pointer,
    recent: Pointer,
    rows: Pointer,
    snapshots: Pointer,
    out: Pointer,  # [tokens, CHANNELS]
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row = rows + tl.program_id(0) * 4
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first_token = tl.load(row)
    await_inputs(HOPPER)
    while first_token >= 0:
        length, slot, start = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        own = recent + slot.to(tl.int64) * (TAPS - 1) * CHANNELS + channels
        for done in range(0, length, BLOCK_TOKENS):
            steps = done + tl.arange(0, BLOCK_TOKENS)[:, None]
            tokens, inside = (
                (first_token + steps).to(tl.int64),
                (steps < length) & (channels < CHANNELS),
            )
            sums = tl.zeros((BLOCK_TOKENS, BLOCK), tl.float32)
            taps = ()
            for tap in tl.static_range(TAPS):
                back = TAPS - 1 - tap
                new = tl.load(
                    inputs + (tokens - back) * STRIDE + channels, inside & (steps >= back), 0.0
                )
                old = tl.load(
                    own + (tap + steps) * CHANNELS, inside & (steps < back) & (start > 0), 0.0
                )
                x = tl.where(steps >= back, new, old)
                sums += x.to(tl.float32) * tl.load(
                    filters + channels * TAPS + tap, channels < CHANNELS, 0.0
                )
                taps += (x,)  # type: ignore[assignment]
            tl.store(out + tokens * CHANNELS + channels, sums * tl.sigmoid(sums), inside)

            tl.debug_barrier()  # What was just read may now be overwritten.
            saves = tl.load(snapshots + tokens, steps < length, -1).to(tl.int64)
            for tap in tl.static_range(TAPS - 1):
                at = own + tap * CHANNELS + 0 * steps
                tl.store(at, taps[tap + 1], inside & (steps == length - 1))
                at = recent + (saves * (TAPS - 1) + tap) * CHANNELS + channels
                tl.store(at, taps[tap + 1], inside & (saves >= 0))
        row += tl.num_programs(0) * 4
        first_token = tl.load(row)


@triton.jit
def _load_tokens(
    filtered: Pointer,
    controls: Pointer,
    log_rates: Pointer,
    step_bias: Pointer,
    tokens: Tensor,  # [n, 1]
    valid: Tensor,
    values: Tensor,  # [1, m]: dims
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """One head's queries, keys, values, strengths and logarithms of decay. Padding does nothing."""
    head, dims = tl.program_id(1), tl.arange(0, max(triton.next_power_of_2(KEY_DIM), 16))[None, :]
    row = filtered + tokens * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    at, inside = row + head // (HEADS // KEY_HEADS) * KEY_DIM + dims, valid & (dims < KEY_DIM)
    q = tl.load(at, inside, 0.0).to(tl.float32)
    k = tl.load(at + KEY_HEADS * KEY_DIM, inside, 0.0).to(tl.float32)
    q *= tl.rsqrt(tl.sum(q * q, 1, keep_dims=True) + _KEY_EPS)
    k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + _KEY_EPS)
    at = row + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
    v = tl.load(at, valid & (values < VALUE_DIM), 0.0).to(tl.float32)

    at = controls + tokens * 2 * HEADS + head
    strengths = tl.sigmoid(tl.load(at, valid, 0.0).to(tl.float32))
    x = tl.load(at + HEADS, valid, 0.0).to(tl.float32) + tl.load(step_bias + head)
    softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return q, k, v, strengths, tl.where(valid, -tl.exp(tl.load(log_rates + head)) * softplus, 0.0)


@triton.jit
def _state_at(
    states: Pointer,
    row: Tensor,
    values: Tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[Pointer, Tensor]:
    dims = tl.arange(0, max(triton.next_power_of_2(KEY_DIM), 16))[:, None]
    states += (row.to(tl.int64) * HEADS + tl.program_id(1)) * (KEY_DIM * VALUE_DIM)
    return states + dims * VALUE_DIM + values, (dims < KEY_DIM) & (values < VALUE_DIM)


@triton.jit
def delta_step(
    filtered: Pointer,
    controls: Pointer,
    log_rates: Pointer,
    step_bias: Pointer,
    states: Pointer,
    rows: Pointer,
    snapshots: Pointer,
    out: Pointer,
    scale: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """For decodes and drafts. It reads and writes each state once, and that is all it costs."""
    row = rows + tl.program_id(0) * 4
    first_token, length = tl.load(row), tl.load(row + 1)
    slot, start = tl.load(row + 2), tl.load(row + 3)
    values = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    await_inputs(HOPPER)
    if first_token < 0:
        return
    at, inside = _state_at(states, slot, values, HEADS, KEY_DIM, VALUE_DIM)
    state = tl.load(at, inside & (start > 0), 0.0)
    for step in range(length):
        token = (first_token + step).to(tl.int64)
        tokens = token + tl.zeros((1, 1), tl.int64)
        q, k, v, strength, decay = _load_tokens(
            filtered, controls, log_rates, step_bias, tokens, tokens >= 0, values,
            HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM,
        )  # fmt: skip
        state *= tl.exp(decay)
        state += k.T * (strength * (v - tl.sum(state * k.T, 0, keep_dims=True)))
        result = tl.sum(state * q.T, 0, keep_dims=True) * scale
        target = out + (token * HEADS + tl.program_id(1)) * VALUE_DIM + values
        tl.store(target, result, values < VALUE_DIM)
        save = tl.load(snapshots + token)
        if save >= 0:
            tl.store(_state_at(states, save, values, HEADS, KEY_DIM, VALUE_DIM)[0], state, inside)
    tl.store(at, state, inside)


@triton.jit
def _invert(coupling: Tensor, PRECISION: tl.constexpr) -> Tensor:
    """The inverse of one plus its strictly lower triangle, from that of ever larger blocks."""
    SIZE: tl.constexpr = coupling.shape[0]
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -coupling, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < SIZE:
            corners = tl.where((i > j) & ((i ^ j) >> level == 1), coupling, 0.0)
            inner = tl.dot(corners, inverse, input_precision=PRECISION)
            inverse -= tl.dot(inverse, inner, input_precision=PRECISION)
    return inverse


@triton.jit
def delta_chunks(
    filtered: Pointer,
    controls: Pointer,
    log_rates: Pointer,
    step_bias: Pointer,
    states: Pointer,
    rows: Pointer,
    snapshots: Pointer,
    out: Pointer,
    scale: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    CHUNK: tl.constexpr,  # From 16 to 64.
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """For longer rows. A chunk ends where a page does, since a snapshot may be wanted there."""
    CUT: tl.constexpr = min(CHUNK, PAGE)
    row, steps = rows + tl.program_id(0) * 4, tl.arange(0, CHUNK)[:, None]
    values = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    first_token = tl.load(row)
    await_inputs(HOPPER)
    while first_token >= 0:
        length, slot, start = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        at, inside = _state_at(states, slot, values, HEADS, KEY_DIM, VALUE_DIM)
        state = tl.load(at, inside & (start > 0), 0.0)
        for cut in range(-(start % CUT), length, CUT):
            begin, end = (
                first_token + tl.maximum(cut, 0),
                first_token + tl.minimum(cut + CUT, length),
            )
            tokens = (begin + steps).to(tl.int64)
            q, k, v, strengths, decays = _load_tokens(
                filtered, controls, log_rates, step_bias, tokens, tokens < end, values,
                HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM,
            )  # fmt: skip
            decays = tl.reshape(decays, (CHUNK,))
            total, last = tl.cumsum(decays), tl.sum(decays)
            between = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0))
            between = tl.where(steps >= tl.arange(0, CHUNK)[None, :], between, 0.0)
            kept = tl.exp(total)[:, None]

            coupling = strengths * between * tl.dot(k, k.T, input_precision=PRECISION)
            errors = strengths * (v - kept * tl.dot(k, state, input_precision=PRECISION))
            corrections = tl.dot(_invert(coupling, PRECISION), errors, input_precision=PRECISION)
            scores = between * tl.dot(q, k.T, input_precision=PRECISION)
            results = kept * tl.dot(q, state, input_precision=PRECISION)
            results = tl.dot(scores, corrections, results, input_precision=PRECISION) * scale
            targets = out + (tokens * HEADS + tl.program_id(1)) * VALUE_DIM + values
            tl.store(targets, results, (tokens < end) & (values < VALUE_DIM))

            corrections *= tl.exp(tl.minimum(last - total, 0.0))[:, None]
            state = tl.dot(k.T, corrections, state * tl.exp(last), input_precision=PRECISION)
            save = tl.load(snapshots + end - 1)
            if save >= 0:
                tl.store(
                    _state_at(states, save, values, HEADS, KEY_DIM, VALUE_DIM)[0], state, inside
                )
        tl.store(at, state, inside)
        row += tl.num_programs(0) * 4
        first_token = tl.load(row)


@triton.jit
def norm_and_gate(
    x: Pointer,  # [tokens, HEADS, DIM], and the result
    gates: Pointer,
    weight: Pointer,
    eps: float,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    gain, inside = tl.load(weight + dims, dims < DIM).to(tl.float32), (heads < HEADS) & (dims < DIM)
    await_inputs(HOPPER)
    at = x + (token * HEADS + heads) * DIM + dims
    y = tl.load(at, inside, 0.0).to(tl.float32)
    z = tl.load(gates + token * GATE_STRIDE + heads * DIM + dims, inside, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / DIM + eps) * gain
    tl.store(at, y * z * tl.sigmoid(z), inside)
