"""What each format costs in accuracy: the table in docs/quantization.md, from `stoker verify`.

    python benchmarks/accuracy.py [ROW ...]

Exits with 1 if a row passes its limit, or fails to beat the plain rounding that it improves on.
The text is chapter III of Mark Twain's The Adventures of Tom Sawyer (1876), which is in the public
domain. It shares nothing with the calibration text.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stoker import StokerError
from stoker.core.config import EngineConfig
from stoker.ops.cpu.backend import CpuOps
from stoker.tools.quantize.recipe import CalibrationText, Recipe, recipe_for
from stoker.tools.quantize.run import quantize_model
from stoker.tools.verify.run import Trial, verify

GROUP_SIZE = 64
CALIBRATION = CalibrationText(num_rows=16, row_length=256)


class Row(NamedTuple):
    recipe: Recipe
    allowed_rise: float = math.inf
    beats: str | None = None
    as_on_blackwell: bool = False


def recipe(qformat: str, **changes: str) -> Recipe:
    return replace(recipe_for(qformat, GROUP_SIZE), **changes)


ROWS = {
    "int8_wo": Row(recipe("int8_wo"), 0.01),
    "int8_sq": Row(recipe("int8_sq"), 0.025, "int8_unsmoothed"),
    "int8_unsmoothed": Row(recipe("int8_sq", method="nearest")),
    "fp8": Row(recipe("fp8"), 0.035),
    "fp8_with_cache": Row(recipe("fp8", kv_cache_dtype="fp8"), 0.035),
    "fp8_pc_pt": Row(recipe("fp8_pc_pt"), 0.035),
    "fp8_block": Row(recipe("fp8_block"), 0.035),
    "int4_gptq": Row(recipe("int4_gptq"), 0.14, "int4_wo"),
    "int4_awq": Row(recipe("int4_awq"), 0.14, "int4_wo"),
    "w4a8_awq": Row(recipe("w4a8_awq"), 0.17),
    "int4_wo": Row(recipe("int4_wo"), 0.20),
    "nvfp4": Row(recipe("nvfp4"), 0.12),
    "nvfp4_activations": Row(recipe("nvfp4"), as_on_blackwell=True),
    "mxfp4": Row(recipe("mxfp4"), 0.30),
    "fp8_cache": Row(recipe("full_prec", kv_cache_dtype="fp8"), 0.035),
    "int8_cache": Row(recipe("full_prec", kv_cache_dtype="int8")),
    "nvfp4_cache": Row(recipe("full_prec", kv_cache_dtype="nvfp4")),
}


def measure(name: str, model: str, text: Path) -> float:
    """Prints the row, and returns its rise in perplexity."""
    CpuOps.multiplies_fp4 = ROWS[name].as_on_blackwell
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        size = quantize_model(EngineConfig(model=model), ROWS[name].recipe, CALIBRATION, folder)
        trial = Trial(reference=model, prompts=text, max_tokens=0)
        report = verify(EngineConfig(model=str(folder)), trial)
    cells = [
        name,
        f"{size / 2**20:.0f}",
        f"{report.perplexity:.2f} / {report.reference_perplexity:.2f}",
        f"{report.perplexity_rise:+.1%}",
        f"{report.mean_kl:.4f}",
        f"{report.top1_agreement:.1%}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return report.perplexity_rise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("tom_sawyer.txt"))
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    print("| Format | MiB | Perplexity | Rise | KL | Top-1 |\n|---|---|---|---|---|---|")
    rises = {
        name: measure(name, arguments.model, arguments.text) for name in arguments.rows or ROWS
    }
    failed = [
        name
        for name, rise in rises.items()
        if not rise <= ROWS[name].allowed_rise or rise >= rises.get(ROWS[name].beats, math.inf)
    ]
    if failed:
        sys.exit(f"These cost too much: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except StokerError as error:
        sys.exit(f"error: {error}")
