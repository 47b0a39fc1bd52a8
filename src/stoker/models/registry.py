"""Which family runs a config."""

from typing import Any

from stoker.core.errors import ModelError
from stoker.layers.decoder import Family
from stoker.layers.settings import Settings
from stoker.models.gpt2 import Gpt2
from stoker.models.gpt_neox import GptNeox
from stoker.models.llama import Llama

# By `model_type`: the family, and the names that `architectures` may give it.
_FAMILIES: dict[str, tuple[type[Family], list[str]]] = {
    "llama": (Llama, ["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"]),
    "gpt_neox": (GptNeox, ["GPTNeoXForCausalLM"]),
    "gpt2": (Gpt2, ["GPT2LMHeadModel", "GPT2Model"]),
}


def find_family(config: dict[str, Any]) -> Family:
    named = config.get("architectures")
    architecture = named[0] if isinstance(named, list) and named else named
    for model_type, (family, architectures) in _FAMILIES.items():
        if architecture in architectures if named else config.get("model_type") == model_type:
            return family(Settings(config))
    supported = ", ".join(architectures[0] for _, architectures in _FAMILIES.values())
    raise ModelError(
        f"The architecture {architecture or config.get('model_type')!r} in config.json is not "
        f"supported. Choose a model of one of these: {supported}."
    )
