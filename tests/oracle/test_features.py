"""docs/features.md is true: cases are drawn until every pair in it has acted on one request."""

import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

import pytest

from stoker import (
    ConfigError,
    DraftTargetDecodingConfig,
    GuidedDecodingParams,
    KvCacheConfig,
    LookaheadDecodingConfig,
    LoraConfig,
    LoRARequest,
    NGramDecodingConfig,
    OutputError,
    SamplingParams,
    ThinkingParams,
)
from stoker.core.config import EngineConfig
from stoker.engine.startup import start_engine
from stoker.tools.build.run import BuildOptions, build_engine
from stoker.worker.startup import load_worker
from tests.support import features as f
from tests.support.adapters import save_adapter
from tests.support.families import CONFIGS, save_random_model
from tests.support.oracle import start_llm
from tests.support.vision import IMAGE_ID, random_picture, save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MARKS = f.read_matrix(Path(__file__).parents[2] / "docs" / "features.md")
TRAITS = {
    "llama-grouped-queries": set(),
    "gpt-oss": {f.EXPERTS, f.WINDOWS},
    "llama4": {f.EXPERTS, f.WINDOWS},
    "gemma4-shared": {f.WINDOWS},
    "deepseek-v3": {f.EXPERTS, f.LATENTS},
    "qwen3.5-moe": {f.EXPERTS, f.STATES},
    "qwen2_5_vl": {f.IMAGES},
}
OF_ENGINES = [f.WEIGHTS, f.KV, f.WINDOWS, f.DRAFTS, f.ADAPTERS, f.HOST, f.HAND_OVER, f.ENGINES]
OF_REQUESTS = [f.CHOICES, f.BEAMS, f.LOGPROBS, f.SCORING, f.GRAMMARS, f.BANS, f.PROCESSORS]
ALWAYS = {f.REUSE, f.CHUNKS, f.PAUSES, *OF_REQUESTS}
SHORTCUTS = {f.REUSE, f.DRAFTS, f.HOST, f.HAND_OVER}
# The model, the settings, and a word for each feature.
REFUSALS = {
    frozenset((f.STATES, f.HAND_OVER)): (
        "qwen3.5",
        {"server_role": "context"},
        "Disaggregated.*recurrent layers",
    ),
}
MAX_SEQ_LEN, MAX_CASES = 64, 40


def pairs_of(features):
    return set(map(frozenset, combinations(features, 2)))


def marked(*marks):
    return {pair for pair, mark in MARKS.items() if mark in marks}


@pytest.fixture(scope="module")
def save_model(byte_llama, tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        if name in CONFIGS:
            config = type(CONFIGS[name]).from_dict(CONFIGS[name].to_dict() | {"vocab_size": 256})
            oracle = save_random_model(config, folder)
            (folder / "tokenizer.json").write_bytes((byte_llama / "tokenizer.json").read_bytes())
        else:
            oracle = save_vision_model(name, folder, byte_llama).oracle
        targets = r"(?!.*vis).*\.(q_proj|q_b_proj|o_proj|in_proj_a|out_proj)"
        adapter = tmp_path_factory.mktemp("adapter")
        save_adapter(folder, adapter, seed=0, oracle=oracle, target_modules=targets)
        return folder, LoRARequest("a", 1, adapter)

    return save


def draw_case(rng, wanted, unused_models):
    """Of many, the one that could cover the most. A quantized cache is checked less strictly."""

    def draw():
        name = rng.choice(unused_models or list(TRAITS))
        return name, ALWAYS | TRAITS[name] | {x for x in OF_ENGINES if rng.random() < 0.6}

    cases = [case for _ in range(60) if not pairs_of((case := draw())[1]) & marked("✗")]
    return max(cases, key=lambda case: (len(pairs_of(case[1]) & wanted), f.KV not in case[1]))


def draw_configs(rng, name, folder, features, built):
    """For the plain path, and for the features."""
    cache = KvCacheConfig(
        max_tokens=4096,
        tokens_per_block=64,
        enable_block_reuse=False,
        dtype=rng.choice(["fp8", "int8"]) if f.KV in features else "auto",
    )
    if f.WINDOWS in features - TRAITS[name]:
        cache = replace(cache, max_attention_window=[11], sink_token_length=rng.choice([0, 3]))
    plain = EngineConfig(
        model=folder,
        device="cpu",
        dtype="float32",
        quantization=rng.choice(["int8_wo", "int4_wo"]) if f.WEIGHTS in features else None,
        max_seq_len=MAX_SEQ_LEN,
        kv_cache_config=cache,
        lora_config=LoraConfig(max_lora_rank=4, max_loras=1) if f.ADAPTERS in features else None,
        disable_overlap_scheduler=True,
    )
    if f.ENGINES in features:
        build_engine(plain, built, BuildOptions())
    drafters = [NGramDecodingConfig(max_matching_ngram_size=1), LookaheadDecodingConfig()]
    drafters += [DraftTargetDecodingConfig(speculative_model_dir=folder)] * (
        f.STATES not in features
    )
    cache = replace(
        cache,
        max_tokens=rng.choice([64, 80, 96]),
        tokens_per_block=rng.choice([2, 4]),
        enable_block_reuse=True,
        host_cache_size=2**22 if f.HOST in features else None,
    )
    return plain, replace(
        plain,
        model=built if f.ENGINES in features else folder,
        max_batch_size=6,
        max_num_tokens=rng.choice([13, 20]),
        kv_cache_config=cache,
        speculative_config=rng.choice(drafters) if f.DRAFTS in features else None,
        server_role="generation" if f.HAND_OVER in features else None,
        disable_overlap_scheduler=False,
    )


def favour_the_next_id(request_id, logits, token_ids, *_):
    logits[..., (token_ids[0][-1] + 1) % 256] += 3


def draw_request(rng, stem, features, adapter):
    """Its prompt, its params, and the features that it asks for."""
    asked = {x for x in OF_REQUESTS if rng.random() < 0.3}
    asked |= {x for x in (f.IMAGES, f.ADAPTERS) if x in features and rng.random() < 0.6}
    bans = [{"bad_token_ids": rng.sample(range(255), 128)}, {"no_repeat_ngram_size": 1}]
    bans.append({"thinking": ThinkingParams(budget=3, closer="</t>", is_open=True)})
    options = {
        f.CHOICES: {"n": 2, "best_of": 2 + (f.BEAMS in asked), "temperature": 1.0},
        f.BEAMS: {"use_beam_search": True, "max_tokens": 7},
        f.LOGPROBS: {"logprobs": 1},
        f.SCORING: {"prompt_logprobs": 1},
        f.GRAMMARS: {"guided_decoding": GuidedDecodingParams(regex=r"([a-z]+=[0-9]{2,};? ?){9}")},
        f.BANS: rng.choice(bans),
        f.PROCESSORS: {"logits_processor": favour_the_next_id},
        f.ADAPTERS: {"lora_request": adapter},
    }
    chosen = {"max_tokens": 26, "seed": rng.getrandbits(32), "end_id": 255}
    chosen |= {"best_of": 2} if f.BEAMS in asked else rng.choice([{}, {"presence_penalty": 1.0}])
    for feature, each in options.items():
        chosen |= each if feature in asked else {}
    ids = stem[: rng.randint(9, len(stem))] + rng.choices(range(255), k=rng.randint(1, 4))
    if f.IMAGES in asked:
        image = random_picture(rng.randrange(2), 24, 16)
        ids = {
            "prompt_token_ids": [*ids[:5], IMAGE_ID, *ids[5:]],
            "multi_modal_data": {"image": [image]},
        }
    # Whether the rest act is seen as it runs.
    return ids, SamplingParams(**chosen), asked - {f.CHOICES, f.LOGPROBS, f.SCORING}


def with_a_guess(rng, params, outcome):
    """One that goes wrong after a while, when the engine's own drafter takes over."""
    return replace(params, draft_token_ids=[*outcome.tokens[0][: rng.randint(4, 20)], 7, 7])


def run_case(rng, name, features, save_model, built):
    """For each request, the features that acted on it, or None if its output differs."""
    folder, adapter = save_model(name)
    plain, config = draw_configs(rng, name, folder, features, built)
    stem = rng.choices(range(255), k=18)
    prompts, params, asked = zip(
        *(draw_request(rng, stem, features, adapter) for _ in range(7)), strict=True
    )
    with f.started(plain) as run:
        expected = run(prompts, params)
    if f.DRAFTS in features:
        params = [with_a_guess(rng, *pair) for pair in zip(params, expected, strict=True)]
    with ExitStack() as stack:
        run, context = stack.enter_context(f.started(config)), None
        if f.HAND_OVER in features:
            roomy = replace(config.kv_cache_config, max_tokens=1024)
            first = replace(config, server_role="context", kv_cache_config=roomy)
            context = stack.enter_context(closing(start_engine(first)))
        outcomes = run(prompts, params, context) + run(prompts, params)
        info = run.engine.info
        assert run.engine.stats().total_failed_transfers == run.engine.stats().num_used_pages == 0
    assert (bool(info.quantization), info.kv_cache_dtype != "float32") == (
        f.WEIGHTS in features,
        f.KV in features,
    )
    of_model = features & {f.WEIGHTS, f.KV, f.WINDOWS, f.EXPERTS, f.LATENTS, f.STATES, f.ENGINES}
    for got, wanted, own in zip(outcomes, expected * 2, asked * 2, strict=True):
        logprobs = pytest.approx(wanted.logprobs, abs=0.05 if f.KV in features else 1e-3)
        is_same = got.tokens == wanted.tokens and got.logprobs == logprobs
        assert is_same or f.KV in features, (config, own, got, wanted)
        yield got.active | own | of_model if is_same else None


def test_every_pair_that_works_gives_the_plain_output(save_model, free_drafts, tmp_path):
    rng, wanted, unused_models, num_unlike = random.Random(0), marked("✓", "○"), list(TRAITS), 0
    if not find_spec("nixl"):
        wanted = {pair for pair in wanted if f.HAND_OVER not in pair}
    for index in range(MAX_CASES):
        name, features = draw_case(rng, wanted, unused_models)
        features -= set() if find_spec("nixl") else {f.HAND_OVER}
        unused_models = [each for each in unused_models if each != name]
        for active in run_case(rng, name, features, save_model, tmp_path / str(index)):
            if active is None:
                num_unlike += 1
                continue
            assert pairs_of(active) <= marked("✓")
            wanted -= pairs_of(active)
            wanted -= {frozenset((x, y)) for x in active for y in features & SHORTCUTS} & marked(
                "○"
            )
        if not wanted and not unused_models:
            break
    assert not wanted
    assert num_unlike <= 2


@pytest.mark.parametrize(
    "pair", sorted(marked("✗"), key=sorted), ids=lambda pair: " and ".join(sorted(pair))
)
def test_every_other_pair_is_refused_by_both_names(pair, tmp_path):
    name, settings, words = REFUSALS[pair]
    CONFIGS[name].save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=words):
        load_worker(EngineConfig(model=tmp_path, device="cpu", load_format="dummy", **settings))


def test_an_adapter_for_the_image_encoder_is_refused(byte_llama, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "a"
    oracle = save_vision_model("qwen2_5_vl", base, byte_llama).oracle
    save_adapter(base, adapter, seed=0, oracle=oracle, target_modules=["qkv"])
    with start_llm(base, enable_lora=True) as llm, pytest.raises(OutputError, match="of images"):
        llm.generate([1, 2], SamplingParams(max_tokens=1), False, LoRARequest("a", 1, adapter))


NO_MODEL = "\N{EN DASH}"


def test_every_pair_has_a_mark():
    of_models = {f.EXPERTS, f.LATENTS, f.STATES, f.IMAGES}
    assert marked("✓", "○", "✗", NO_MODEL) == pairs_of({*ALWAYS, *OF_ENGINES, *of_models})
    assert marked(NO_MODEL) == pairs_of(of_models).difference(*map(pairs_of, TRAITS.values()))
