"""What to make of a model: a scheme, and the algorithm that chooses its weights."""

from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from stoker.core.checks import Checks
from stoker.core.config import DTYPES, KV_CACHE_DTYPES
from stoker.core.errors import ConfigError
from stoker.core.schemes import MIN_GROUP_SIZE, SCHEMES, Scheme

Method = Literal["nearest", "smoothquant", "awq", "gptq"]

UNQUANTIZED = "full_prec"
QFORMATS = (*SCHEMES, UNQUANTIZED)

_METHODS: dict[str, Method] = {
    "int8_sq": "smoothquant",
    "int4_awq": "awq",
    "w4a8_awq": "awq",
    "int4_gptq": "gptq",
}
_check = Checks(lambda message, _name: ConfigError(message))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    qformat: str
    scheme: Scheme | None
    method: Method = "nearest"
    smoothing: float = 0.5  # SmoothQuant's alpha.
    kv_cache_dtype: str = "auto"
    dtype: str = "auto"  # Of what is not quantized.
    quantize_head: bool = False

    def __post_init__(self) -> None:
        _check.choice("--kv-cache-dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        _check.choice("--dtype", self.dtype, DTYPES)
        _check.number("SmoothQuant's alpha", self.smoothing, 0, 1)
        if self.quantize_head and self.scheme is None:
            raise ConfigError("--quantize-lm-head needs a --qformat.")


def recipe_for(qformat: str, group_size: int | None = None) -> Recipe:
    scheme = SCHEMES.get(_check.choice("--qformat", qformat, QFORMATS))
    if scheme and scheme.weights == "int4" and group_size is not None:
        scheme = structs.replace(scheme, group_size=checked_group_size(group_size))
    return Recipe(qformat=qformat, scheme=scheme, method=_METHODS.get(qformat, "nearest"))


def checked_group_size(size: int) -> int:
    if size < -1 or (size > 0 and size % MIN_GROUP_SIZE):
        expected = f"a multiple of {MIN_GROUP_SIZE}, or 0 for whole rows"
        raise _check.refuse("The group size", expected, size)
    return max(size, 0)


@dataclass(frozen=True, kw_only=True)
class CalibrationText:
    dataset: str | None = None  # A file or a Hub data set. None is the built-in text.
    num_rows: int = 512
    row_length: int = 512
    seed: int = 1234
    tokenizer: str | None = None
