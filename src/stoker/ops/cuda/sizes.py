"""Rounding for grids and tiles. Triton's own takes microseconds on the host, for every launch."""

MAX_EXPERT_TILE_ROWS = 256  # The workspace has room to pad each expert's rows by this many.


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
