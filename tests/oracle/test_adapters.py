"""Adapters give PEFT's logits, whoever shares their batch and however they are paged."""

import math
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker import (
    LLM,
    ConfigError,
    LoraConfig,
    LoRARequest,
    ModelError,
    ModelRunner,
    OutputError,
    RequestError,
    SamplingParams,
)
from stoker.checkpoint.peft import read_peft_folder
from tests.support.adapters import save_adapter
from tests.support.folders import edit_json
from tests.support.oracle import generate, load_oracle, oracle_logits, start_llm
from tests.support.vision import IMAGE_ID, random_picture, save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

KINDS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "wide": {"target_modules": "all-linear", "r": 64, "use_rslora": True},
    "uneven": {
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"layers.1.mlp.up_proj": 20, "k_proj": 1},
        "alpha_pattern": {"down_proj": 32},
    },
    "ends": {"target_modules": ["embed_tokens", "lm_head"], "r": 17},
}
PROMPT = random.Random(0).choices(range(256), k=19)
SCORED = SamplingParams(max_tokens=8, return_context_logits=True, return_generation_logits=True)


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    """Each request's adapter, and the model that PEFT makes of it."""
    root = tmp_path_factory.mktemp("adapters")
    made = {None: load_oracle(tiny_llama)}
    for seed, (name, options) in enumerate(KINDS.items()):
        model = save_adapter(tiny_llama, root / name, seed=seed, **options)
        made[LoRARequest(name, seed, root / name)] = model
    return made


@pytest.mark.parametrize("max_loras", [1, 8])
def test_a_mixed_batch_equals_peft(tiny_llama, adapters, max_loras):
    config = LoraConfig(max_loras=max_loras, host_cache_bytes=1 if max_loras == 1 else 2**30)
    requests = list(adapters) * 2
    with start_llm(tiny_llama, lora_config=config, max_num_tokens=50, page_size=4) as llm:
        results = llm.generate([PROMPT] * 10, SCORED, use_tqdm=False, lora_request=requests)
        steps_before = llm.stats().total_steps  # Those depend on how fast the adapters were read.
        again = llm.generate([PROMPT] * 10, SamplingParams(max_tokens=8), False, requests)
        assert (llm.stats().total_steps - steps_before < 16) == (max_loras == 8)
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 5
    for request, result, reused in zip(requests, results, again, strict=True):
        (output,) = result.outputs
        wanted = oracle_logits(adapters[request], PROMPT + output.token_ids[:-1])
        got = torch.cat([result.context_logits, output.generation_logits[1:]])
        torch.testing.assert_close(got, wanted, atol=2e-3, rtol=0)
        assert (reused.outputs[0].token_ids, reused.cached_tokens) == (output.token_ids, 16)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_other_families_take_an_adapter_on_every_layer(tmp_path, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}
    wide = {"n_inner" if family == "gpt2" else "intermediate_size": 64, "initializer_range": 0.2}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **wide))
    base.save_pretrained(tmp_path / "base")
    targets = r".*(wte|embed_in|lm_head|embed_out|\.c_\w+|query_key_value|dense\w*)"
    model = save_adapter(tmp_path / "base", tmp_path / "adapter", seed=0, target_modules=targets)
    with start_llm(tmp_path / "base", enable_lora=True) as llm:
        got = llm.generate(PROMPT, SCORED, False, LoRARequest("a", 1, tmp_path / "adapter"))
    torch.testing.assert_close(got.context_logits, oracle_logits(model, PROMPT), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_an_adapter_on_a_vision_models_text_layers_equals_peft(kind, byte_llama, tmp_path):
    model, image = save_vision_model(kind, tmp_path / "base", byte_llama), random_picture(0, 20, 20)
    targets = r".*language_model.*_proj|lm_head"
    model.oracle = save_adapter(
        None, tmp_path / "a", seed=0, oracle=model.oracle, target_modules=targets
    ).base_model.model
    prompt = {"prompt_token_ids": [7, IMAGE_ID, 8, 9], "multi_modal_data": {"image": [image]}}
    with start_llm(model.folder, tokenizer=model.folder, enable_lora=True) as llm:
        got = llm.generate(prompt, SCORED, False, LoRARequest("a", 1, tmp_path / "a"))
    wanted = model.logits(got.prompt_token_ids, [image])
    torch.testing.assert_close(got.context_logits, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("quantization", ["fp8", "int8_wo"])
def test_an_adapter_works_on_a_quantized_base(tiny_llama, adapters, quantization):
    request = list(adapters)[2]
    with start_llm(tiny_llama, enable_lora=True, quantization=quantization) as llm:
        got = llm.generate(PROMPT, SCORED, False, request).context_logits
    near, far = (torch.dist(got, oracle_logits(adapters[each], PROMPT)) for each in (request, None))
    assert near < far / 3


def test_a_thousand_adapters_pass_through_a_fixed_room(tiny_llama, adapters, tmp_path):
    kinds = list(adapters)[1::2]
    requests = [
        LoRARequest("a", i, shutil.copytree(kinds[i % 2].lora_path, tmp_path / str(i)))
        for i in range(1000)
    ]
    config = LoraConfig(max_loras=4, max_lora_rank=32, host_cache_bytes=2**17)
    params = SamplingParams(max_tokens=1, return_generation_logits=True)
    with start_llm(tiny_llama, lora_config=config) as llm:
        results = llm.generate([[3]] * 1000, params, False, requests)
    wanted = torch.cat([oracle_logits(adapters[kind], [3]) for kind in kinds]).repeat(500, 1)
    got = torch.cat([result.outputs[0].generation_logits for result in results])
    torch.testing.assert_close(got, wanted, atol=2e-3, rtol=0)


def test_the_model_runner_takes_adapters_by_place(tiny_llama, adapters):
    request = list(adapters)[2]
    with ModelRunner.from_dir(tiny_llama, lora_dir=[request.lora_path], dtype="float32") as runner:
        ids = runner.generate([PROMPT] * 2, lora_uids=["-1", "0"], max_new_tokens=1)
    wanted = [oracle_logits(adapters[each], PROMPT)[-1].argmax() for each in (None, request)]
    assert ids[:, 0, -1].tolist() == wanted


def test_scales_targets_and_reuse_on_a_real_model(smollm, tmp_path):
    """One folder is written again and again, while the prompt's pages stay cached."""

    def matrices(module, inputs, outputs, rank=4, names=(".lora_A.weight", ".lora_B.weight")):
        shapes = [(rank, inputs), (outputs, rank)]
        return {
            f"base_model.model.model.{module}{name}": torch.arange(math.prod(shape))
            .sin()
            .view(shape)
            / 10
            for name, shape in zip(names, shapes, strict=True)
        }

    values = {
        k: v
        for i in range(30)
        for k, v in matrices(f"layers.{i}.self_attn.v_proj", 576, 192).items()
    }
    second = "layers.1.self_attn.v_proj"
    embedding = matrices(
        "embed_tokens", 49152, 576, names=(".lora_embedding_A", ".lora_embedding_B")
    )
    cases = [
        (values, {}, -0.7703),
        (values, {"use_rslora": True}, -3.3989),
        (
            values | matrices(second, 576, 192, 2),
            {"rank_pattern": {second: 2}, "alpha_pattern": {second: 32}},
            -4.7118,
        ),
        (embedding, {}, -0.5496),
    ]
    params = SamplingParams(max_tokens=1, logprobs=0, logit_bias={7042: 100})
    config = LoraConfig(
        max_loras=1, max_lora_rank=4, lora_target_modules=["attn_v", "embed_tokens"]
    )
    with start_llm(smollm, tokenizer=smollm, page_size=2, lora_config=config) as llm:

        def logprob(request):
            result = llm.generate("The capital of France is", params, False, request)
            return result.outputs[0].cumulative_logprob

        assert logprob(None) == pytest.approx(-0.7565, abs=0.002)
        for index, (tensors, options, wanted) in enumerate(cases):
            save_file(tensors, tmp_path / "adapter_model.safetensors")
            (tmp_path / "adapter_config.json").unlink(missing_ok=index == 0)
            edit_json(tmp_path / "adapter_config.json", r=4, lora_alpha=8, **options)
            assert logprob(LoRARequest("same", 1, tmp_path)) == pytest.approx(wanted, abs=0.002)


QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("options", "tensors", "error", "cause"),
    [
        ({"use_dora": True}, {}, RequestError, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, RequestError, "modules_to_save"),
        ({"r": 65}, {}, RequestError, "max_lora_rank"),
        ({"r": "4"}, {}, RequestError, "whole number"),
        ({"rank_pattern": {"(": 2}}, {}, RequestError, "regular expressions"),
        ({"alpha_pattern": {"(?i)q_proj": 2}}, {}, RequestError, "regular expressions"),
        ({}, {f"{QUERY}B.weight": torch.full((64, 4), 3e38)}, OutputError, "not finite"),
        ({"use_rslora": "false"}, {}, RequestError, "true or false"),
        ({"r": 8}, {}, OutputError, r"imply \[8, 64\]"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(64)}, OutputError, "model.norm"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(256, 64)}, OutputError, "lm_head"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(260, 64)}, OutputError, "260 rows"),
        ({}, {f"{QUERY[:-5]}weight": torch.ones(64, 64)}, OutputError, "cannot apply"),
        ({"r": 8, "base_model_name_or_path": "gpt2"}, {}, OutputError, "its config names 'gpt2'"),
        ({}, {f"{QUERY}A.weight": torch.full((4, 64), math.nan)}, OutputError, "not finite"),
        (
            {},
            {f"{QUERY}{x}.weight".replace(".0.", ".7."): torch.ones(1) for x in "AB"},
            OutputError,
            "not have",
        ),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_fails_alone(
    tiny_llama, adapters, tmp_path, options, tensors, error, cause
):
    folder = shutil.copytree(list(adapters)[1].lora_path, tmp_path / "bad")
    edit_json(folder / "adapter_config.json", **options)
    weights = folder / "adapter_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items()} | tensors, weights)
    with start_llm(tiny_llama, enable_lora=True) as llm:
        with pytest.raises(error, match=cause):
            llm.generate(PROMPT, lora_request=LoRARequest("bad", 1, folder), use_tqdm=False)
        assert len(generate(llm, [PROMPT], 2)[0]) == 2


def test_a_folder_above_an_adapter_points_to_it(adapters, tmp_path):
    shutil.copytree(list(adapters)[1].lora_path, tmp_path / "sql")
    with pytest.raises(ModelError, match=r"not an adapter.* Did you mean .*/sql\?"):
        read_peft_folder(tmp_path)


def test_an_engine_must_have_room_for_the_adapter(tiny_llama, adapters):
    request = list(adapters)[2]
    with start_llm(tiny_llama) as llm, pytest.raises(RequestError, match="enable_lora"):
        llm.generate(PROMPT, lora_request=request)
    with start_llm(tiny_llama, lora_config=LoraConfig(lora_target_modules=["q_proj"])) as llm:  # noqa: SIM117
        with pytest.raises(OutputError, match="lora_target_modules"):
            llm.generate(PROMPT, lora_request=request, use_tqdm=False)
    with pytest.raises(ConfigError, match="'query', but this model has"):
        LLM(
            tiny_llama,
            skip_tokenizer_init=True,
            lora_config=LoraConfig(lora_target_modules=["query"]),
        )
