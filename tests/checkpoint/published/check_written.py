"""Check that transformers and compressed-tensors read what `stoker quantize` writes as Stoker does.

Run it in the environment that make_fixtures.py describes, with Stoker installed too:

    python -m tests.checkpoint.published.check_written MODEL [QFORMAT[+KV_CACHE_DTYPE] ...]
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM

from stoker.core.schemes import SCHEMES
from stoker.ops.reference import ReferenceOps
from tests.support.commands import BRIEF_CALIBRATION, IDS, error, logits_of, stoker


def widen(tensor):
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


if __name__ == "__main__":
    model = sys.argv[1]
    exact = logits_of(model)
    for name in sys.argv[2:] or [*SCHEMES, "fp8+fp8", "int8_wo+int8"]:
        qformat, _, cache = name.partition("+")
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            flags = ("--qformat", qformat, "--kv_cache_dtype", cache or "auto", *BRIEF_CALIBRATION)
            stoker("quantize", "--model_dir", model, "--output_dir", folder, *flags)
            ours = logits_of(folder, ops=[ReferenceOps])
            other = AutoModelForCausalLM.from_pretrained(folder)
            other(torch.tensor([IDS]))  # It widens its weights on first use, to their stored dtype.
            theirs = other._apply(widen)(torch.tensor([IDS])).logits[0]
        print(
            f"{name}: {error(ours, theirs):.4f} apart, {error(ours, exact):.4f} from the original"
        )
