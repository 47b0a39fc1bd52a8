"""A draft model shares its target's tokenizer, but its vocabulary may be padded to another size."""

import shutil
from pathlib import Path

import pytest
import torch

from stoker import ModelError, SamplingParams, SpeculativeConfig
from stoker.core.schemes import SCHEMES
from stoker.layers.decoder import Decoder, Embedding
from stoker.layers.formats import plain_weight, quantize_linear
from stoker.layers.resizing import resize_vocabulary
from stoker.ops.operands import Linear
from tests.support.commands import stoker
from tests.support.families import CONFIGS, save_random_model
from tests.support.folders import edit_json, edit_weights
from tests.support.oracle import generate, start_llm
from tests.support.texts import word_tokenizer

WIDE, NARROW = 128, 117
WORDS = [f"w{index}" for index in range(110)]
PARAMS = [
    SamplingParams(max_tokens=24, **options)
    for options in (
        {},
        {"temperature": 1.0, "top_p": 0.9, "seed": 1},
        {"temperature": 2.0, "seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    )
]


def save_pair(name, root):
    """One model, with all its rows and without the last few."""
    wide, narrow = root / "wide", root / "narrow"
    save_random_model(CONFIGS[name], wide)
    word_tokenizer(WORDS).save(str(wide / "tokenizer.json"))
    shutil.copytree(wide, narrow)
    edit_json(narrow / "config.json", vocab_size=NARROW, vocab_size_per_layer_input=NARROW)

    def cut(tensors):
        for key in tensors:
            if "embed_tokens" in key or "lm_head" in key:
                tensors[key] = tensors[key][:NARROW]

    edit_weights(narrow, cut)
    return wide, narrow


def assert_drafts_for(target, draft, vocab_size):
    prompts = [[3, vocab_size - 1, 50, 7]] * len(PARAMS)
    with start_llm(target) as llm:
        plain = generate(llm, prompts, PARAMS)
    with start_llm(target, speculative_config=SpeculativeConfig(draft_model=draft)) as llm:
        assert generate(llm, prompts, PARAMS) == plain
        stats = llm.stats()
    if vocab_size == WIDE:
        assert max(map(max, plain)) >= NARROW
        assert 15 < stats.total_accepted_tokens < stats.total_drafted_tokens
    else:  # Once it is cut, the draft is the target.
        assert 15 < stats.total_accepted_tokens == stats.total_drafted_tokens


@pytest.mark.parametrize("name", ["qwen2", "gemma4-shared"])  # Gemma embeds for each layer too.
def test_either_size_drafts_for_the_other(name, tmp_path, free_drafts):
    wide, narrow = save_pair(name, tmp_path)
    assert_drafts_for(wide, narrow, WIDE)
    assert_drafts_for(narrow, wide, NARROW)


def test_a_quantized_engine_for_two_ranks_is_padded(tmp_path, free_drafts):
    wide, narrow = save_pair("llama", tmp_path)
    flags = ("--quantization", "int8_wo", "--tp-size", 2)
    stoker("build", narrow, "--output-dir", tmp_path / "engine", *flags)
    assert_drafts_for(wide, tmp_path / "engine", WIDE)


def test_a_tensorrt_llm_checkpoint_drafts(free_drafts):
    folder = Path(__file__).parents[1] / "checkpoint/published/tensorrt-llm-awq"
    with start_llm(folder, speculative_config=SpeculativeConfig(draft_model=folder)) as llm:
        generate(llm, [[1, 2, 3]], 8)
        assert llm.stats().total_accepted_tokens > 0


@pytest.mark.parametrize("format", [None, "fp8", "fp8_pc_pt", "int8_wo", "int4_wo", "nvfp4"])
@pytest.mark.parametrize("size", [30, 45])
def test_a_head_keeps_its_format_and_is_padded_with_its_blandest_row(format, size):
    weight = torch.randn(40, 128, generator=torch.Generator().manual_seed(0)) + 3
    weight[17] = 3
    head = Linear(weight.clone(), torch.arange(40.0), reader="sampler")
    if format:
        quantize_linear(head, SCHEMES[format], torch.ones(()))
    model = Decoder(Embedding(weight if format else head.weight), [], None, head)
    resize_vocabulary(model, size)
    ids = [*range(40), *[17] * 5][:size]
    assert plain_weight(model.head, torch.float32).equal(plain_weight(head, torch.float32)[ids])
    assert model.embedding.tokens.equal(weight[ids]) and model.head.bias.tolist() == ids
    assert (model.head.weight.dtype, model.head.reader) == (head.weight.dtype, "sampler")
    assert (model.head.weight is model.embedding.tokens) == (format is None)


def test_only_added_tokens_may_differ(tmp_path):
    wide, narrow = save_pair("llama", tmp_path)
    config, path = SpeculativeConfig(draft_model=narrow), narrow / "tokenizer.json"
    tokenizer = word_tokenizer(WORDS)
    tokenizer.add_special_tokens(["<think>"])
    tokenizer.save(str(path))
    start_llm(wide, speculative_config=config).shutdown()

    word_tokenizer(WORDS[::-1]).save(str(path))
    same_size = shutil.copytree(narrow, tmp_path / "same")
    shutil.copy(wide / "tokenizer.json", same_size)
    for target in (wide, same_size):
        with pytest.raises(ModelError, match="tokenizer differs"):
            start_llm(target, speculative_config=config)

    path.unlink()
    edit_json(narrow / "vocab.json", a=0, b=1, ab=2)
    (narrow / "merges.txt").write_text("a b\n")
    with pytest.raises(ModelError, match="tokenizer differs"):
        start_llm(wide, speculative_config=config)
