"""Rounding for grids and tiles. Triton's own takes microseconds on the host, for every launch."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
