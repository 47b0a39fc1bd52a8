"""Published models' configs are accepted, with as many parameters as transformers gives them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from stoker.core.config import EngineConfig
from stoker.layers.census import Census
from stoker.models.registry import find_family
from stoker.worker.blueprint import read_blueprint

TIMED = Path(__file__).parents[2] / "benchmarks" / "configs"
FOLDERS = [
    TIMED / name for name in ("llama-3.1-8b", "mixtral-8x7b", "qwen3-30b-a3b", "gpt-oss-20b")
]
FOLDERS += sorted((Path(__file__).parent / "configs").iterdir())


def count_stored(config):
    with torch.device("meta"):
        has_images = hasattr(config, "vision_config")
        model = (AutoModelForImageTextToText if has_images else AutoModelForCausalLM).from_config(
            config
        )
    stored = {id(x): x for x in model.state_dict(keep_vars=True).values()}  # A tied head is one.
    return sum(x.numel() for x in stored.values())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_published_configs(folder):
    family = read_blueprint(EngineConfig(model=folder)).family
    assert Census(family).total == count_stored(AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize(
    "model_type", ["llama4_text", "gemma4_text", "qwen3_5_text", "qwen3_5_moe_text", "llava"]
)
def test_transformers_default_configs(model_type):
    config = AutoConfig.for_model(model_type)
    assert Census(find_family(json.loads(config.to_json_string()))).total == count_stored(config)
