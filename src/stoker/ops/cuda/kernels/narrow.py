"""Device functions that read and round narrow numbers. All work on 32-bit values.

Reading moves a code's bits into a float32 and no further: the result is the code's value times a
tiny power of two, often subnormal, which costs a GPU nothing. That takes one to three integer
instructions where a conversion would run at an eighth of their rate, and needs no FP8 hardware.
"""

import triton
import triton.language as tl

from stoker.ops.cuda.kernels.common import Pointer, Tensor

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def lift_of(number: str, plane: int) -> float:
    """Brings tiny values into the normal range, and every plane's to one size.

    Any activation stays finite under it too.
    """
    return 2.0 ** (100 - 4 * plane * (number == "int4"))


@triton.constexpr_function
def gain_of(number: str) -> float:
    """What is left to multiply a lifted value by."""
    return 2.0 ** {"int4": 49, "int8": 49, "fp8": 20}.get(number, 26)


@triton.constexpr_function
def offset_of(number: str) -> float:
    """What `tiny_values` adds to an integer, to make it unsigned."""
    return {"int4": 8.0, "int8": 128.0}.get(number, 0.0)


@triton.jit
def tiny_values(words: Tensor, NUMBER: tl.constexpr, PLANE: tl.constexpr) -> Tensor:
    """Of signed bytes, or of one nibble of each word."""
    bits = words.to(tl.int32)
    if NUMBER == "int4":
        bits &= 15 << 4 * PLANE
    elif NUMBER == "int8":
        bits = bits & 255 ^ 128
    elif NUMBER == "fp8":
        bits = bits << 20 & -0x78100000
    else:  # The shift to the right leaves a copy of the sign at the top.
        bits = bits << 28 - 4 * PLANE >> 6 & -0x7E400000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_bytes(base: Pointer, at: Tensor, inside: Tensor) -> Tensor:
    """Signed, and read as whole words: Triton 3.6 can garble bytes that change threads."""
    words = tl.load(base.to(tl.pointer_type(tl.int32)) + (at >> 2), inside, 0)
    return words << (24 - (at & 3) * 8).to(tl.int32) >> 24


@triton.jit
def store_bytes(at: Pointer, values: Tensor, inside: Tensor) -> None:
    """From whichever thread holds each value, for the same reason."""
    if _IS_COMPILED:
        tl.inline_asm_elementwise(
            """{
            .reg .pred chosen;
            setp.ne.u32 chosen, $3, 0;
            @chosen st.global.u8 [$1], $2;
            mov.u32 $0, 0;
            }""",
            "=r,l,r,r",
            [at.to(tl.int64), values, inside.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(at, values, inside)


@triton.jit
def load_steps(scales: Pointer, at: Tensor, inside: Tensor, NUMBER: tl.constexpr) -> Tensor:
    if NUMBER == "nvfp4":
        steps = tiny_values(load_bytes(scales, at, inside), "fp8", 0) * 2.0**120
    elif NUMBER == "mxfp4":
        steps = ((load_bytes(scales, at, inside) & 255) << 23).to(tl.float32, bitcast=True)
    else:
        steps = tl.load(scales + at, inside, 0).to(tl.float32)
    return steps


@triton.jit
def round_to_even(x: Tensor) -> Tensor:
    """For magnitudes below 2**22: float32 has no fraction left at 1.5 * 2**23."""
    return x + 12582912.0 - 12582912.0


@triton.jit
def round_to_int8(x: Tensor) -> Tensor:
    """Still in float32."""
    return round_to_even(tl.minimum(tl.maximum(x, -128.0), 127.0))


@triton.jit
def fp4_codes(x: Tensor) -> Tensor:
    size = tl.minimum(tl.abs(x), 6.0)
    code = round_to_even(tl.minimum(size * 2, tl.minimum(size + 2, size * 0.5 + 4)))
    return code.to(tl.int32) | tl.where(x < 0, 8, 0)


@triton.jit
def nvfp4_scales(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest FP8 numbers above zero: their bits, and their values."""
    bits = (tl.minimum(tl.maximum(wanted, 2.0**-9), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
    bits = bits + 0x7FFFF + (bits >> 20 & 1) >> 20
    return bits, tiny_values(bits, "fp8", 0) * 2.0**120
