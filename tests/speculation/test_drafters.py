"""Every drafter leaves the target's tokens as they were, and drafts what its layout says."""

import copy
import shutil

import pytest
import torch

import stoker
from stoker import ConfigError, ModelError, RequestError, SamplingParams, SpeculativeConfig
from tests.support.folders import edit_json, edit_weights
from tests.support.oracle import generate, start_llm

TREE = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]
OPTIONS = [
    {},
    {"temperature": 0.4, "seed": 3},
    {"repetition_penalty": 0.3},
    {"no_repeat_ngram_size": 4, "logprobs": 1, "stop_token_ids": [5], "min_tokens": 20},
]


def config_for(name, drafts):
    kind, _, shape = name.partition(" ")
    if kind in ("ngram", "lookahead"):
        return {"ngram": stoker.NGramDecodingConfig, "lookahead": stoker.LookaheadDecodingConfig}[
            kind
        ]()
    shapes = {"": {}, "static": {"tree_paths": TREE}, "dynamic": {"tree_width": 3}}
    return SpeculativeConfig(draft_model=drafts[kind], **shapes[shape])


def run(llm, prompts, options):
    results = llm.generate(prompts, SamplingParams(max_tokens=40, **options), use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    return [(x.token_ids, x.finish_reason, [list(p) for p in x.logprobs or ()]) for x in outputs]


@pytest.fixture(scope="module")
def plain(fitted):
    with start_llm(fitted.target) as llm:
        return [run(llm, fitted.prompts, options) for options in OPTIONS]


TRAINED = [
    "medusa",
    "medusa static",
    "redrafter dynamic",
    "eagle",
    "eagle static",
    "eagle3",
    "eagle3 dynamic",
]


@pytest.mark.parametrize("name", ["ngram", "lookahead", "model", *TRAINED])
def test_the_output_is_the_targets_own(fitted, plain, rounds, name):
    limits = {"page_size": 4, "cache_tokens": 140, "max_seq_len": 64, "max_num_tokens": 40}
    config = config_for(name, fitted.drafts)
    with start_llm(fitted.target, speculative_config=config, **limits) as llm:
        assert [run(llm, fitted.prompts, options) for options in OPTIONS] == plain
        stats = llm.stats()
    assert 20 < stats.total_accepted_tokens < 0.9 * stats.total_drafted_tokens
    assert stats.num_used_pages == 0
    is_tree = any(len(set(draft.parents)) < len(draft.parents) for _, draft in rounds)
    assert is_tree == (" " in name or name == "lookahead")


@pytest.mark.parametrize("name", TRAINED)
def test_drafts_are_those_of_a_plain_transcription(fitted, rounds, name):
    limits = {"page_size": 4, "max_num_tokens": 30, "reuse": False}
    with start_llm(
        fitted.target, speculative_config=config_for(name, fitted.drafts), **limits
    ) as llm:
        generate(llm, fitted.prompts[:3], 22)
    transcription, depths = fitted.transcriptions[name.partition(" ")[0]], set()
    for ids, draft in rounds[::2]:
        paths = [[]]
        for token, parent in zip(draft.token_ids, draft.parents, strict=True):
            paths.append([*paths[parent], token])
        depths.add(len(max(paths, key=len)))
        for parent in set(draft.parents):
            children = [path[-1] for path in paths[1:] if path[:-1] == paths[parent]]
            assert (
                children
                == transcription.after(ids, paths[parent]).topk(len(children)).indices.tolist()
            )
    assert max(depths) >= 3


def assert_first_drafts(fitted, rounds, folder, transcription, mode="auto"):
    config = SpeculativeConfig(mode=mode, draft_model=folder)
    with start_llm(fitted.target, speculative_config=config) as llm:
        generate(llm, fitted.prompts[:1], 12)
    firsts = [(ids, draft.token_ids[0]) for ids, draft in rounds if len(draft.token_ids)]
    assert len(firsts) > 2
    assert all(token == transcription.after(ids, []).argmax() for ids, token in firsts)


def test_eagle_uses_its_biases_and_its_own_embedding(fitted, rounds, tmp_path):
    torch.manual_seed(0)
    eagle = copy.deepcopy(fitted.transcriptions["eagle"])
    eagle.config = eagle.config | {"qkv_bias": True}
    for name in ("q_proj", "k_proj", "v_proj"):
        eagle.layers[0].self_attn[name].bias = torch.nn.Parameter(torch.randn(32))
    eagle.embed_tokens = torch.nn.Embedding(64, 32)
    eagle.embed = eagle.embed_tokens.forward
    assert_first_drafts(fitted, rounds, eagle.save(tmp_path / "draft"), eagle)


def test_eagle_3s_layer_may_be_named_as_eagle_1s(fitted, rounds, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("midlayer", "layers.0")] = tensors.pop(name)
        tensors["t2d"] = torch.ones(64, dtype=torch.bool)

    folder = shutil.copytree(fitted.drafts["eagle3"], tmp_path / "draft")
    edit_weights(folder, rename)
    assert_first_drafts(fitted, rounds, folder, fitted.transcriptions["eagle3"])


def test_medusas_config_need_not_count_its_heads(fitted, rounds, tmp_path):
    folder = shutil.copytree(fitted.drafts["medusa"], tmp_path / "draft")
    shutil.copy(fitted.target / "config.json", folder)
    assert_first_drafts(fitted, rounds, folder, fitted.transcriptions["medusa"], "medusa")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop("d2t"), "no d2t"),
        (lambda tensors: tensors.update({"fc_norm.weight": torch.ones(32)}), "hold fc_norm"),
    ],
)
def test_eagles_missing_and_left_over_tensors_are_named(fitted, tmp_path, edit, cause):
    folder = shutil.copytree(fitted.drafts["eagle3"], tmp_path / "draft")
    edit_weights(folder, edit)
    with pytest.raises(ModelError, match=cause):
        start_llm(fitted.target, speculative_config=SpeculativeConfig(draft_model=folder))


def test_a_draft_model_samples_with_the_targets_noise(fitted, rounds):
    config = stoker.DraftTargetDecodingConfig(speculative_model_dir=fitted.target)
    params = SamplingParams(max_tokens=30, temperature=2.0, presence_penalty=1.0)
    with start_llm(fitted.target, speculative_config=config, max_num_tokens=8) as llm:
        for result in llm.generate(fitted.prompts[:2], params, use_tqdm=False):
            assert result.accepted_tokens == result.drafted_tokens > 15


def test_a_draft_model_fills_in_the_pages_that_it_rested_through(fitted, free_drafts):
    """It is the target itself, so one wrong or missing position would cost it a draft."""
    config = stoker.DraftTargetDecodingConfig(speculative_model_dir=fitted.target)
    limits = {"page_size": 4, "cache_tokens": 64, "max_seq_len": 64, "max_num_tokens": 8}
    undrafted, drafted = (SamplingParams(max_tokens=count) for count in (1, 14))
    with start_llm(fitted.target, speculative_config=config, **limits) as llm:
        for start in range(0, 40, 10):  # Each takes the pages of those before it.
            prompt = [(start + i * i) % 64 for i in range(30)]
            llm.generate(prompt[:18], undrafted, use_tqdm=False)
            for ending in ([1], [2]):
                result = llm.generate(prompt + ending, drafted, use_tqdm=False)
                assert result.accepted_tokens == result.drafted_tokens > 5
        assert llm.stats().total_cached_tokens == 4 * (16 + 28)


def test_a_clients_drafts_are_verified(fitted, plain):
    (tokens, _, _), prompt = plain[0][0], fitted.prompts[0]
    guess = [*tokens[:9], tokens[9] ^ 1, *tokens[10:]]
    params = SamplingParams(max_tokens=40, draft_token_ids=guess)
    with start_llm(
        fitted.target, speculative_config=SpeculativeConfig(mode="draft_tokens_external")
    ) as llm:
        result = llm.generate(prompt, params, use_tqdm=False)
    assert result.outputs[0].token_ids == tokens
    assert 7 <= result.accepted_tokens < result.drafted_tokens
    with start_llm(fitted.target) as llm, pytest.raises(RequestError, match="speculates"):
        llm.generate(prompt, params)


@pytest.mark.parametrize(
    ("name", "mode", "changes", "cause"),
    [
        ("eagle3", "medusa", {}, "for the mode eagle"),
        ("eagle", "auto", {"hidden_size": 64}, "hidden_size is 64"),
        (
            "eagle3",
            "auto",
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}},
            "has 7",
        ),
        ("eagle3", "auto", {"draft_vocab_size": 50}, "lm_head.weight has shape"),
        ("redrafter", "auto", {"rnn": False}, "weights hold rnn_u"),
        ("model", "auto", {"vocab_size": 65}, "65 logits"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(fitted, tmp_path, name, mode, changes, cause):
    folder = shutil.copytree(fitted.drafts[name], tmp_path / "draft")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=f"cannot draft for this model.*{cause}"):
        start_llm(
            fitted.target, speculative_config=SpeculativeConfig(mode=mode, draft_model=folder)
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "eagle"}, "draft-model"),
        ({"mode": "ngram", "draft_model": "a"}, "no use"),
        ({"mode": "ngram", "max_draft_len": 64}, "max_draft_len"),
        ({"draft_model": "a", "tree_paths": [[0, 1]]}, "not its parent"),
        ({"mode": "mtp", "draft_model": "a"}, "no use"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        SpeculativeConfig(**options)


def test_the_configs_take_the_arguments_of_tensorrt_llms_examples():
    eagle3 = stoker.Eagle3DecodingConfig(speculative_model="a/b", eagle3_one_model=True)
    assert vars(eagle3) == vars(stoker.SpeculativeConfig(mode="eagle", draft_model="a/b"))
    tree = stoker.EagleDecodingConfig(speculative_model="a/b", max_draft_len=63, num_eagle_layers=4)
    assert (tree.max_draft_len, tree.max_tree_size) == (4, 63)
    assert stoker.MTPDecodingConfig(max_draft_len=3, relaxed_topk=10).max_draft_len == 3
    with pytest.raises(TypeError, match="is_keep_al'"):
        stoker.NGramDecodingConfig(is_use_oldest=True, is_keep_al=True)
