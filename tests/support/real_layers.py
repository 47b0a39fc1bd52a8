"""Small models with real weights. `python -m tests.support.real_layers DIR` writes them to a
folder, which STOKER_TEST_MODELS can name on a machine that has no network."""

import json
import os
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from stoker.checkpoint.hub import resolve_model

LAYERS, VOCAB_SIZE = 3, 4096


def write_pythia(target):
    shutil.copytree(resolve_model("EleutherAI/pythia-14m"), target)


def write_smollm_layers(target):
    """SmolLM2's first layers, with their outliers, and a cut vocabulary."""
    source = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    weights = {
        name: tensor[:VOCAB_SIZE].clone() if "embed_tokens" in name else tensor
        for name, tensor in load_file(source / "model.safetensors").items()
        if ".layers." not in name or int(name.split(".")[2]) < LAYERS
    }
    config = json.loads((source / "config.json").read_text())
    target.mkdir(parents=True)
    save_file(weights, target / "model.safetensors")
    config.update(num_hidden_layers=LAYERS, vocab_size=VOCAB_SIZE)
    (target / "config.json").write_text(json.dumps(config))


WRITERS = {"pythia": write_pythia, "smollm-layers": write_smollm_layers}


def real_model(name, scratch):
    folder = Path(os.environ.get("STOKER_TEST_MODELS", scratch)) / name
    if not folder.exists():
        WRITERS[name](folder)
    return folder


if __name__ == "__main__":
    for model in WRITERS:
        real_model(model, sys.argv[1])
