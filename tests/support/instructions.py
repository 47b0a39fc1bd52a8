"""The PTX of `kernels.lanes`, for the interpreter, as NVIDIA's manual describes it."""

from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime import interpreter

from tests.support.memory_check import note_read


def _halves(words, kind):
    return torch.from_numpy(words.copy()).view(kind).float().view(len(words), -1)


def _words(halves, kind):
    return halves.to(kind).contiguous().view(torch.int32).numpy()[:, 0]


def _multiply_tiles(registers, kind):
    a, b = (
        torch.stack([_halves(each, kind) for each in some]).unflatten(1, (-1, 8, 4))
        for some in (registers[:4], registers[4:6])
    )
    # Register, warp, group, thread in its group, half. Odd registers of A hold the lower rows.
    product = torch.einsum("krwgth,kwnth->rwgn", a.unflatten(0, (2, 2)), b)
    by_register = product.unflatten(3, (4, 2)).permute(0, 4, 1, 2, 3).reshape(4, -1).numpy()
    return list(by_register + np.stack(registers[6:]))


def _run(opcode, operands, num_results):
    kind = torch.bfloat16 if "bf16" in opcode else torch.float16
    if opcode.startswith("ld.global"):
        assert not (operands[0] % (4 * num_results)).any(), "a misaligned address"
        addresses, always = operands[0].astype(np.uint64), np.ones(len(operands[0]), bool)
        note_read(addresses, 4 * num_results)
        nothing = np.zeros(len(always), np.int32)
        return [
            interpreter._interpreter.load(addresses + 4 * i, always, nothing, nothing.dtype)
            for i in range(num_results)
        ]
    if opcode == "lop3.b32":
        return [operands[0] & operands[1] | operands[2]]
    if opcode.startswith("cvt.rn"):
        return [_words(torch.from_numpy(operands[0].copy())[:, None].repeat(1, 2), kind)]
    if opcode.startswith("fma.rn"):
        a, b, c = (_halves(each, kind).double() for each in operands)
        return [_words(a * b + c, kind)]
    assert opcode.startswith("mma.sync.aligned.m16n8k16"), opcode
    return _multiply_tiles(operands, kind)


def run_instruction(builder, text, constraints, operands, types, is_pure, pack):
    results = _run(text.split()[0], [each.data for each in operands], len(types))
    handles = [interpreter.TensorHandle(x, t.scalar) for x, t in zip(results, types, strict=True)]
    return SimpleNamespace(get_result=handles.__getitem__)
