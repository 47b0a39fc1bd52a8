"""How a linear layer is quantized, apart from any file layout or kernel."""

import math
from typing import Literal

from msgspec import Struct, structs

Number = Literal["fp8", "int8", "int4", "nvfp4", "mxfp4"]

FP4_GROUP_SIZES = {"nvfp4": 16, "mxfp4": 32}
# Kernels take a row's weights in runs of this many, each under one scale.
MIN_GROUP_SIZE = 32
BLOCK_ROWS = 128  # Rows that share their scales when Stoker makes block-scaled FP8.


class Scheme(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Engines store these, so a field's name and meaning are fixed."""

    weights: Number
    group_size: int = 0  # Inputs that share a scale in each row of weights. 0 is the whole row.
    symmetric: bool = True  # Otherwise each group also has a zero point.
    inputs: Number | None = None  # What activations are rounded to, if anything.
    # One calibrated scale, one for each token, or one for each of a token's groups.
    input_scaling: Literal["static", "token", "group"] = "token"

    @property
    def name(self) -> str:
        """The nearest `--qformat`. Which algorithm chose the weights does not show in them."""
        if self.weights in FP4_GROUP_SIZES:
            return self.weights
        if self.weights == "fp8" and self.group_size:
            return "fp8_block"
        if self.inputs is None:
            return f"{self.weights}_wo"
        if self.weights == "fp8":
            return "fp8" if self.input_scaling == "static" else "fp8_pc_pt"
        return "int8_sq" if self.weights == "int8" else "w4a8"

    @property
    def bytes_per_weight(self) -> float:
        """With its group's scale and zero point."""
        group_bytes = {"fp8": 4, "nvfp4": 1, "mxfp4": 1}.get(self.weights, 3)
        return self.bits / 8 + (group_bytes / self.group_size if self.group_size else 0)

    @property
    def bits(self) -> int:
        return 8 if self.weights in ("fp8", "int8") else 4

    @property
    def is_plain_fp8(self) -> bool:
        """Whether it has the form that GPU libraries multiply as it is."""
        return self.weights == self.inputs == "fp8" and not self.group_size

    @property
    def can_run(self) -> bool:
        if self.weights in FP4_GROUP_SIZES:
            has_its_groups = self.group_size == FP4_GROUP_SIZES[self.weights]
            return has_its_groups and self.symmetric and self.inputs in (None, self.weights)
        inputs = {"fp8": ("fp8",), "int8": ("int8",), "int4": ("fp8", "int8")}[self.weights]
        may_have_zeros = self.weights == "int4" or (self.weights, self.inputs) == ("int8", None)
        return (
            self.group_size >= 0
            and self.group_size % MIN_GROUP_SIZE == 0
            and self.inputs in (None, *inputs)
            and (self.symmetric or may_have_zeros)
            and (self.input_scaling != "group" or self.group_size > 0)
        )

    def num_groups(self, width: int) -> int:
        """The last may be short."""
        return -(-width // (self.group_size or width))

    def fitted_to(self, width: int) -> "Scheme | None":
        """With groups that divide `width`, as other engines need. None if there can be none."""
        if not self.group_size or width % self.group_size == 0:
            return self
        if self.weights in FP4_GROUP_SIZES:
            return None
        size = math.gcd(width, self.group_size)
        if size >= MIN_GROUP_SIZE:
            return structs.replace(self, group_size=size)
        scaling = "token" if self.input_scaling == "group" else self.input_scaling
        return structs.replace(self, group_size=0, input_scaling=scaling)

    def __str__(self) -> str:
        words = f"{self.weights} weights"
        if self.group_size:
            words += f" in groups of {self.group_size}"
        if not self.symmetric:
            words += " with zero points"
        if self.inputs:
            scaling = "static" if self.input_scaling == "static" else f"per-{self.input_scaling}"
            words += f", {scaling} {self.inputs} activations"
        return words


# By `--qformat`.
SCHEMES = {
    "fp8": Scheme("fp8", inputs="fp8", input_scaling="static"),
    "fp8_pc_pt": Scheme("fp8", inputs="fp8"),
    "fp8_block": Scheme("fp8", 128, inputs="fp8", input_scaling="group"),
    "int8_sq": Scheme("int8", inputs="int8"),
    "int8_wo": Scheme("int8"),
    "int4_wo": Scheme("int4", 128, symmetric=False),
    "int4_awq": Scheme("int4", 128, symmetric=False),
    "int4_gptq": Scheme("int4", 128, symmetric=False),
    "w4a8_awq": Scheme("int4", 128, inputs="fp8"),
    "nvfp4": Scheme("nvfp4", 16, inputs="nvfp4", input_scaling="group"),
    "mxfp4": Scheme("mxfp4", 32),
}
# These search over calibration text for minutes, so they are not applied while a model loads.
SEARCHED_FORMATS = ("int8_sq", "int4_awq", "int4_gptq", "w4a8_awq")

# A calibrated scale is the largest magnitude over one of these, as ModelOpt has it.
INPUT_RANGES = {"fp8": 448.0, "int8": 127.0, "nvfp4": 6 * 448.0}
KV_CACHE_RANGES = {"fp8": 448.0, "int8": 127.0, "nvfp4": 448.0}
