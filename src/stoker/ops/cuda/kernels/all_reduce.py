"""An all-reduce for a few tokens, fused with the residual add and the norm that follow it.

A program takes one token. It writes its rank's term into every rank's inbox, raises a flag there,
waits for its own flags, and adds the terms up in rank order, so all ranks get the same bits.

A token's flags count its calls, and calls use the two halves of an inbox in turn. No rank can be
two calls ahead, since it needs every rank's flag for the one between. So nothing is ever reset.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, await_inputs, inverse_scale
from stoker.ops.cuda.kernels.rowwise import _scale_by_token

_SPINS = tl.constexpr(1024)  # Between two looks at the host's memory.


@triton.jit
def _await_flags(flags: Pointer, call: int, stop: Pointer) -> None:
    spins = 0
    while (tl.min(tl.load(flags, volatile=True) - call) < 0) & (spins >= 0):
        spins += 1
        if spins == _SPINS:
            spins = -tl.load(stop, volatile=True)


@triton.jit(do_not_specialize=["rank"])
def all_reduce_add_norm(
    term: Pointer,  # [PARTS, tokens, WIDTH]
    inboxes: Pointer,  # A tuple of each rank's [2, MAX_TOKENS, RANKS, WIDTH]
    own_inbox: Pointer,
    flag_addresses: Pointer,  # Of each rank's [MAX_TOKENS, RANKS]
    own_flags: Pointer,
    calls: Pointer,  # [MAX_TOKENS]
    stop: Pointer,  # In the host's memory. 1 means that a rank is lost, and nobody is to wait.
    rank: int,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    out_scale: Pointer,
    token_scales: Pointer,
    eps: float,
    RANKS: tl.constexpr,
    MAX_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    CENTERED: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, token * WIDTH + columns
    ranks = tl.minimum(tl.arange(0, triton.next_power_of_2(RANKS)), RANKS - 1)
    their_flags = tl.load(flag_addresses + ranks).to(tl.pointer_type(tl.int32))
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    out_gain = inverse_scale(out_scale)
    await_inputs(HOPPER)

    call = tl.load(calls + token) + 1
    place = ((call & 1) * MAX_TOKENS + token) * RANKS * WIDTH + columns
    own = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        own += tl.load(term + part * tl.num_programs(0) * WIDTH + at, inside, 0.0).to(tl.float32)
    for peer in tl.static_range(RANKS):
        tl.store(inboxes[peer] + place + rank * WIDTH, own, inside)
    tl.debug_barrier()  # So that the release below covers every thread's stores.
    tl.store(calls + token, call)
    tl.atomic_xchg(their_flags + token * RANKS + rank, call, sem="release", scope="sys")
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    _await_flags(own_flags + token * RANKS + ranks, call, stop)
    tl.debug_barrier()

    for peer in tl.static_range(RANKS):
        x += tl.load(own_inbox + place + peer * WIDTH, inside, 0.0, volatile=True).to(tl.float32)
    x = x.to(residual.dtype.element_ty)
    tl.store(residual + at, x, inside)
    x = x.to(tl.float32)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, _scale_by_token(x * out_gain, token_scales), inside)
