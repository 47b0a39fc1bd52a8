"""A model's own layer drafts what transformers' decoder layer gives in its place."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from stoker import ModelError, MTPDecodingConfig, SamplingParams
from tests.support.commands import stoker
from tests.support.drafts import Drafter, Eagle
from tests.support.families import deepseek, qwen3_5
from tests.support.folders import edit_json, edit_weights
from tests.support.oracle import generate, start_llm

PROMPTS = [[index, 9, 4, 31, 7, 7, 12] for index in range(3)]


class Mtp(Eagle):
    def __init__(self, target, longer):
        """`longer` has one more layer than `target`, and that one is taken."""
        Drafter.__init__(self, target)
        hidden, eps = target.config.hidden_size, target.config.rms_norm_eps
        self.layer = longer.model.layers[-1]
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.enorm, self.hnorm, self.norm = (type(target.model.norm)(hidden, eps) for _ in range(3))
        for norm in (self.enorm, self.hnorm, self.norm):
            norm.weight.data += torch.rand(hidden) - 0.5

    def step(self, hidden, ids):
        x = self.eh_proj(torch.cat([self.enorm(self.embed(ids)), self.hnorm(hidden)], -1))
        count = x.shape[1]
        axes = (3, 1) if "qwen" in self.target.config.model_type else (1,)
        turns = self.target.model.rotary_emb(x, torch.arange(count).expand(*axes, -1))
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        return self.norm(self.layer(x, attention_mask=mask, position_embeddings=turns))


def store_as_deepseek(tensors, mtp):
    own = {"eh_proj": mtp.eh_proj, "enorm": mtp.enorm, "hnorm": mtp.hnorm}
    own |= {"shared_head.norm": mtp.norm, "shared_head.head": mtp.target.lm_head}
    own |= {"embed_tokens": mtp.target.model.embed_tokens}
    tensors |= {f"model.layers.2.{name}.weight": x.weight.clone() for name, x in own.items()}


def store_as_qwen(tensors, mtp):
    for name in [name for name in tensors if ".layers.2." in name]:
        tensors["mtp.layers.0." + name.partition(".layers.2.")[2]] = tensors.pop(name)
    own = {"fc": mtp.eh_proj, "pre_fc_norm_embedding": mtp.enorm, "pre_fc_norm_hidden": mtp.hnorm}
    tensors |= {
        f"mtp.{name}.weight": x.weight.clone() for name, x in (own | {"norm": mtp.norm}).items()
    }


KINDS = ["linear_attention", "full_attention"]
SIZES = {"num_hidden_layers": 3, "vocab_size": 64}
# With the layer as its third, how it is stored, and what the config then says.
FAMILIES = {
    "deepseek": (deepseek(3, **SIZES), store_as_deepseek, {"num_nextn_predict_layers": 1}),
    "qwen3.5": (
        qwen3_5("qwen3_5_text", layer_types=[*KINDS, KINDS[1]], **SIZES),
        store_as_qwen,
        {"layer_types": KINDS},
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def own_layer(request, tmp_path_factory):
    torch.manual_seed(0)
    folder, (config, store, settings) = tmp_path_factory.mktemp("mtp"), FAMILIES[request.param]
    longer = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    target = copy.deepcopy(longer).requires_grad_(False)
    del target.model.layers[2]
    target.config.num_hidden_layers = 2
    texts = target.generate(torch.tensor(PROMPTS), max_new_tokens=30, do_sample=False).clone()
    mtp = Mtp(target, longer).fit(texts, 8)
    longer.save_pretrained(folder)
    edit_weights(folder, lambda tensors: store(tensors, mtp))
    edit_json(folder / "config.json", num_hidden_layers=2, **settings)
    return folder, mtp, texts[:, len(PROMPTS[0]) :].tolist()


def test_it_drafts_as_transcribed_and_changes_no_token(own_layer, rounds):
    (folder, mtp, greedy), config = own_layer, MTPDecodingConfig(num_nextn_predict_layers=3)
    seeded = SamplingParams(max_tokens=20, temperature=0.5, seed=1)
    with start_llm(folder) as llm:
        sampled = generate(llm, PROMPTS, seeded)
    with start_llm(folder, speculative_config=config, page_size=4, max_num_tokens=16) as llm:
        assert generate(llm, PROMPTS, 30) == greedy
        stats, greedy_rounds = llm.stats(), list(rounds)
        assert generate(llm, PROMPTS, seeded) == sampled
    assert 15 < stats.total_accepted_tokens < 0.9 * stats.total_drafted_tokens
    for ids, draft in greedy_rounds[::3]:
        for depth, token in enumerate(draft.token_ids):
            assert token == mtp.after(ids, draft.token_ids[:depth]).argmax()
    assert max(len(draft.token_ids) for _, draft in greedy_rounds[::3]) == 3


def test_a_quantized_folder_and_its_engine_keep_the_layer(own_layer, free_drafts, tmp_path):
    flags, results = ("--device", "cpu", "--dtype", "float32", "--output_dir"), []
    stoker("quantize", "--model_dir", own_layer[0], "--qformat", "int8_wo", *flags, tmp_path / "q")
    stoker("build", "--checkpoint_dir", tmp_path / "q", "--pp_size", 2, *flags, tmp_path / "engine")
    for folder in (tmp_path / "q", tmp_path / "engine"):
        config = MTPDecodingConfig(num_nextn_predict_layers=2)
        with start_llm(folder, speculative_config=config, pipeline_parallel_size=1) as llm:
            results.append((generate(llm, PROMPTS, 20), llm.stats().total_accepted_tokens))
    assert results[0] == results[1] and results[0][1] > 10


def test_a_model_without_the_layer_is_refused(tiny_llama):
    with pytest.raises(ModelError, match=r"cannot draft for itself.*no layer for multi-token"):
        start_llm(tiny_llama, speculative_config=MTPDecodingConfig())
