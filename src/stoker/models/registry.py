"""Which family runs a config: a built-in one, or one from a call or another package."""

from importlib.metadata import entry_points
from typing import Any

from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, ModelError
from stoker.layers import Family
from stoker.models.deepseek import DeepseekV2, DeepseekV3
from stoker.models.falcon import Bloom, Falcon
from stoker.models.gemma import Gemma, Gemma2, Gemma3, Gemma3WithVision
from stoker.models.gemma4 import Gemma4, Gemma4WithVision
from stoker.models.gpt2 import Gpt2
from stoker.models.gpt_neox import GptNeox
from stoker.models.gpt_oss import GptOss
from stoker.models.gptj import GptJ
from stoker.models.llama import Llama
from stoker.models.llama4 import Llama4, Llama4WithVision
from stoker.models.llava import Llava
from stoker.models.mistral import Mistral
from stoker.models.mixtral import Mixtral
from stoker.models.nemotron import Nemotron
from stoker.models.phi import Phi, Phi3
from stoker.models.qwen import Qwen2, Qwen3, Qwen3Moe
from stoker.models.qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3_5MoeWithVision, Qwen3_5WithVision
from stoker.models.qwen_vl import QwenVl

ENTRY_POINT_GROUP = "stoker.models"

# By `model_type`: the family, and the names that `architectures` may give it.
_BUILT_IN: dict[str, tuple[type[Family], list[str]]] = {
    "llama": (Llama, ["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"]),
    "llama4_text": (Llama4, ["Llama4ForCausalLM"]),
    "llama4": (Llama4WithVision, ["Llama4ForConditionalGeneration"]),
    "llava": (Llava, ["LlavaForConditionalGeneration"]),
    "mistral": (Mistral, ["MistralForCausalLM", "MistralModel"]),
    "mixtral": (Mixtral, ["MixtralForCausalLM"]),
    "qwen2": (Qwen2, ["Qwen2ForCausalLM", "Qwen2Model"]),
    "qwen2_5_vl": (QwenVl, ["Qwen2_5_VLForConditionalGeneration"]),
    "qwen3": (Qwen3, ["Qwen3ForCausalLM", "Qwen3Model"]),
    "qwen3_moe": (Qwen3Moe, ["Qwen3MoeForCausalLM"]),
    "qwen3_5_text": (Qwen3_5, ["Qwen3_5ForCausalLM"]),
    "qwen3_5": (Qwen3_5WithVision, ["Qwen3_5ForConditionalGeneration"]),
    "qwen3_5_moe_text": (Qwen3_5Moe, ["Qwen3_5MoeForCausalLM"]),
    "qwen3_5_moe": (Qwen3_5MoeWithVision, ["Qwen3_5MoeForConditionalGeneration"]),
    "deepseek_v2": (DeepseekV2, ["DeepseekV2ForCausalLM"]),
    "deepseek_v3": (DeepseekV3, ["DeepseekV3ForCausalLM"]),
    "gpt_oss": (GptOss, ["GptOssForCausalLM"]),
    "gemma": (Gemma, ["GemmaForCausalLM"]),
    "gemma2": (Gemma2, ["Gemma2ForCausalLM"]),
    "gemma3_text": (Gemma3, ["Gemma3ForCausalLM"]),
    "gemma3": (Gemma3WithVision, ["Gemma3ForConditionalGeneration"]),
    "gemma4_text": (Gemma4, ["Gemma4ForCausalLM"]),
    "gemma4": (Gemma4WithVision, ["Gemma4ForConditionalGeneration"]),
    "phi": (Phi, ["PhiForCausalLM"]),
    "phi3": (Phi3, ["Phi3ForCausalLM"]),
    "nemotron": (Nemotron, ["NemotronForCausalLM"]),
    "falcon": (Falcon, ["FalconForCausalLM"]),
    "bloom": (Bloom, ["BloomForCausalLM", "BloomModel"]),
    "gptj": (GptJ, ["GPTJForCausalLM"]),
    "gpt_neox": (GptNeox, ["GPTNeoXForCausalLM"]),
    "gpt2": (Gpt2, ["GPT2LMHeadModel", "GPT2Model"]),
}
_registered: dict[str, type[Family]] = {}


def register_model(architecture: str, family: type[Family]) -> None:
    """Run models whose config.json names `architecture` with `family`, in this process."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise ConfigError(f"{architecture} needs a subclass of Family, not {quoted(family)}.")
    _registered[architecture] = family


def find_family(config: dict[str, Any]) -> Family:
    family = _family_for(config)
    settings = family.settings_of(config)
    if not settings.flag("is_causal", True):
        raise ModelError("config.json sets is_causal to False, and Stoker's attention is causal.")
    return family(settings)


def _family_for(config: dict[str, Any]) -> type[Family]:
    named = config.get("architectures")
    architecture = str(named[0] if isinstance(named, list) and named else named)
    if architecture in _registered:
        return _registered[architecture]
    for model_type, (family, architectures) in _BUILT_IN.items():
        if architecture in architectures if named else config.get("model_type") == model_type:
            return family
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if architecture in installed.names:
        register_model(architecture, installed[architecture].load())
        return _registered[architecture]
    supported = [names[0] for _, names in _BUILT_IN.values()] + sorted(
        {*_registered, *installed.names}
    )
    raise ModelError(
        f"The architecture {quoted(architecture if named else config.get('model_type'))} in "
        f"config.json is not supported. Choose a model of one of these: {', '.join(supported)}."
    )
