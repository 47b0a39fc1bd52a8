"""Check that transformers and compressed-tensors read what `stoker quantize` writes as Stoker does.

Run it in the environment that make_fixtures.py describes, with Stoker installed too:

    python -m tests.checkpoint.published.check_written MODEL [QFORMAT[+KV_CACHE_DTYPE] ...]

Weights must agree. Logits agree closely only where activations are not rounded: elsewhere the
least difference tips some to the next step.
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM

from stoker.checkpoint.model import open_model
from stoker.checkpoint.stored_layer import StoredLayer
from stoker.core.schemes import SCHEMES
from stoker.ops.numbers import real_weights
from stoker.ops.reference import ReferenceOps
from tests.support.commands import BRIEF_CALIBRATION, IDS, error, logits_of, stoker

CACHES = ("full_prec+fp8", "int8_wo+int8", "int8_wo+nvfp4")


def widen(tensor):
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def weight_errors(folder, other):
    stored = open_model(folder)
    for name, module in other.named_modules():
        if isinstance(module, torch.nn.Linear):
            layer = StoredLayer(stored.open_weights(), name, *module.weight.shape, other.device)
            matrix = stored.quantization.read(layer)
            yield error(real_weights(matrix), module.weight) if matrix else 0


def check(model, name):
    qformat, _, cache = name.partition("+")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        flags = ("--qformat", qformat, "--kv_cache_dtype", cache or "auto", *BRIEF_CALIBRATION)
        stoker("quantize", "--model_dir", model, "--output_dir", folder, *flags)
        # It widens its weights on first use, and FP4 always to bfloat16.
        dtype = torch.bfloat16 if "fp4" in qformat else torch.float32
        other, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), torch.tensor([IDS])
        other(ids)
        theirs = other._apply(widen)(ids).logits[0]
        logits = error(logits_of(folder, ops=[ReferenceOps]), theirs)
        weights = max(weight_errors(folder, other))
    print(f"{name}: weights {weights:.1e} apart, logits {logits:.1e} apart")
    assert weights < 4e-3


if __name__ == "__main__":
    for name in sys.argv[2:] or [*SCHEMES, *CACHES]:
        check(sys.argv[1], name)
