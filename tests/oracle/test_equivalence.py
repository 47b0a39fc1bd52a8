"""Any combination of scheduling features gives the plain path's tokens, under any sampling.

A new feature that must not change the output joins `draw_engine` or `draw_params`, and the matrix
that `test_features` covers.
"""

import json
import random
from functools import partial
from itertools import chain

import pytest

from stoker import (
    DraftTargetDecodingConfig,
    GuidedDecodingParams,
    LookaheadDecodingConfig,
    LoraConfig,
    LoRARequest,
    NGramDecodingConfig,
    SamplingParams,
    SpeculativeConfig,
)
from stoker.worker.drafters import loading
from tests.support import drafts
from tests.support.adapters import save_adapter
from tests.support.families import CONFIGS, save_random_model
from tests.support.oracle import start_llm

VOCAB_SIZE, MAX_SEQ_LEN = 256, 96


def draw_engine(rng, draft):
    return {
        "max_seq_len": MAX_SEQ_LEN,
        "max_num_tokens": rng.choice([5, 16, 37, 256]),
        "max_batch_size": rng.choice([3, 16]),
        "enable_chunked_prefill": rng.random() < 0.8,
        "page_size": rng.choice([1, 2, 4, 16, 32]),
        "cache_tokens": rng.choice([MAX_SEQ_LEN, 160, 160, 2048]),
        "reuse": rng.random() < 0.7,
        "disable_overlap_scheduler": rng.random() < 0.3,
        "policy": rng.choice(["max_utilization", "max_utilization", "guaranteed_no_evict"]),
        "speculative_config": rng.choice(
            [None, NGramDecodingConfig(max_matching_ngram_size=1), LookaheadDecodingConfig(), draft]
        ),
        "lora_config": LoraConfig(max_lora_rank=16, max_loras=rng.choice([1, 2])),
    }


def draw_params(rng, adapters):
    options = {
        "temperature": rng.choice([0.0, 0.7, 1.5]),
        "top_k": rng.choice([3, 40]),
        "top_p": rng.choice([0.5, 0.95]),
        "min_p": 0.05,
        "repetition_penalty": rng.choice([0.8, 1.5]),
        "presence_penalty": rng.choice([-1.0, 1.5]),
        "frequency_penalty": rng.choice([-0.3, 0.8]),
        "min_tokens": rng.randint(1, 20),
        "stop_token_ids": rng.sample(range(100, VOCAB_SIZE), 20),
    }
    rarer = {
        "n": 2,
        "best_of": 3,
        "use_beam_search": True,
        "logprobs": 2,
        "prompt_logprobs": 1,
        "logit_bias": dict.fromkeys(rng.sample(range(VOCAB_SIZE), 5), 3.0),
        "bad_token_ids": [rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 2)) for _ in range(99)],
        "no_repeat_ngram_size": rng.randint(1, 2),
        "guided_decoding": GuidedDecodingParams(regex=r"([a-z]+=[0-9]{2,};? ?){2,4}"),
        "stop": list("xyz"),
    }
    options["lora_request"] = rng.choice(adapters)
    chosen = {name: value for name, value in options.items() if rng.random() < 0.4}
    chosen |= {name: value for name, value in rarer.items() if rng.random() < 0.2}
    return SamplingParams(
        max_tokens=rng.choice([20, 35, 50, None]), seed=rng.getrandbits(64), end_id=255, **chosen
    )


def draw_prompt(rng, stem):
    return stem[: rng.randrange(len(stem))] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 6))


def summarize(output):
    places = (output.prompt_logprobs or [None])[1:] + (output.logprobs or [])
    logprobs = [score.logprob for place in places for score in place.values()]
    return (output.token_ids, output.text, output.finish_reason, list(map(list, places))), logprobs


def run(llm, prompts, params, *, streaming):
    results = [
        llm.generate_async(*pair, streaming=streaming) for pair in zip(prompts, params, strict=True)
    ]
    for result in results:
        texts = [""] * len(result.outputs)
        for _ in result:
            texts = [
                text + each.text_diff for text, each in zip(texts, result.outputs, strict=True)
            ]
        assert texts == [output.text for output in result.outputs]
    return [list(map(summarize, result.outputs)) for result in results]


@pytest.fixture(scope="module")
def plain(tiny_llama, scripted, tmp_path_factory):
    """Prompts, their params, and their outputs when run one at a time with no feature on."""
    rng = random.Random(0)
    stem = rng.choices(range(VOCAB_SIZE), k=32)
    prompts = [draw_prompt(rng, stem) for _ in range(40)]
    adapters = [LoRARequest("a", seed, tmp_path_factory.mktemp("adapter")) for seed in range(2)]
    for seed, adapter in enumerate(adapters):
        save_adapter(tiny_llama, adapter.lora_path, seed=seed, target_modules="all-linear")
    params = [draw_params(rng, adapters) for _ in prompts]
    with start_llm(
        tiny_llama,
        tokenizer=scripted,
        max_seq_len=MAX_SEQ_LEN,
        max_batch_size=1,
        enable_lora=True,
        page_size=128,
        reuse=False,
        enable_chunked_prefill=False,
        disable_overlap_scheduler=True,
    ) as llm:
        return list(zip(prompts, params, run(llm, prompts, params, streaming=False), strict=True))


def test_every_combination_gives_the_plain_tokens(tiny_llama, scripted, plain, free_drafts):
    draft = DraftTargetDecodingConfig(speculative_model_dir=tiny_llama)
    num_pauses = num_cached_tokens = num_accepted = num_drafted = 0
    for seed in range(14):
        rng = random.Random(seed)
        settings = draw_engine(rng, draft)
        prompts, params, expected = map(list, zip(*rng.sample(plain, 8), strict=True))
        with start_llm(tiny_llama, tokenizer=scripted, **settings) as llm:
            results = run(llm, prompts, params, streaming=seed % 2 == 0)
            for got, wanted in zip(chain(*results), chain(*expected), strict=True):
                assert got[0] == wanted[0], (seed, settings)
                assert got[1] == pytest.approx(wanted[1], abs=1e-3)
            num_pauses += llm.stats().total_pauses
            num_cached_tokens += llm.stats().total_cached_tokens
            num_accepted += llm.stats().total_accepted_tokens
            num_drafted += llm.stats().total_drafted_tokens
    assert 150 < num_accepted < num_drafted - 150
    assert num_pauses > 5
    assert num_cached_tokens > 100


@pytest.mark.parametrize(
    ("kind", "tree_width"),
    [(drafts.Medusa, 3), (drafts.ReDrafter, 2), (drafts.Eagle, 3), (drafts.Eagle3, 1)],
)
def test_learned_drafters_give_the_plain_tokens(
    tiny_llama, scripted, plain, free_drafts, kind, tree_width, tmp_path, monkeypatch
):
    """Their weights are random, so few drafts hit. `tests/speculation` has fitted ones."""
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 64}
    sizes["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 0, 0]}
    (tmp_path / "config.json").write_text(json.dumps(kind.config | sizes))
    monkeypatch.setattr(loading, "_open_weights", lambda *_: None)
    mode = "eagle" if issubclass(kind, drafts.Eagle) else "auto"
    draft = SpeculativeConfig(mode=mode, draft_model=tmp_path, tree_width=tree_width)
    rng = random.Random(kind.__name__)
    settings = draw_engine(rng, draft) | {"speculative_config": draft, "max_num_tokens": 37}
    prompts, params, expected = map(list, zip(*rng.sample(plain, 6), strict=True))
    with start_llm(tiny_llama, tokenizer=scripted, **settings) as llm:
        results = run(llm, prompts, params, streaming=False)
        assert llm.stats().total_drafted_tokens > 20
    for got, wanted in zip(chain(*results), chain(*expected), strict=True):
        assert got[0] == wanted[0]
        assert got[1] == pytest.approx(wanted[1], abs=1e-3)


@pytest.mark.parametrize("name", ["gpt-oss", "llama4", "gemma4-shared"])
def test_windows_that_give_pages_back_give_the_plain_tokens(name, scripted, free_drafts, tmp_path):
    """Under beams and trees of drafts. It takes a roomy cache, which `test_features` never has."""
    config, rng = CONFIGS[name], random.Random(name)
    save_random_model(
        type(config).from_dict(config.to_dict() | {"vocab_size": VOCAB_SIZE}), tmp_path
    )
    stem = rng.choices(range(VOCAB_SIZE), k=32)
    prompts = [draw_prompt(rng, stem) for _ in range(4)]
    options = [
        {"best_of": 2, "use_beam_search": True},
        {"n": 2, "temperature": 0.7},
        *[{"max_tokens": 40}] * 2,
    ]
    params = [
        SamplingParams(**{"max_tokens": 9, "seed": 1, "logprobs": 1} | each) for each in options
    ]
    start = partial(start_llm, tmp_path, tokenizer=scripted, max_seq_len=80)
    with start(max_batch_size=8, page_size=64, reuse=False) as llm:
        expected = run(llm, prompts, params, streaming=False)
    trees = LookaheadDecodingConfig(
        max_window_size=2, max_ngram_size=2, max_verification_set_size=2
    )
    limits = {"max_num_tokens": 16, "max_batch_size": 3, "page_size": 2, "cache_tokens": 160}
    with start(speculative_config=trees, **limits) as llm:
        results = run(llm, prompts, params, streaming=False)
        assert llm.info.capacity.windows and llm.stats().total_cached_tokens
    for got, wanted in zip(chain(*results), chain(*expected), strict=True):
        assert got[0] == wanted[0]
        assert got[1] == pytest.approx(wanted[1], abs=1e-3)


@pytest.mark.parametrize(
    ("tp_size", "pp_size", "drafter"), [(2, 1, "trees"), (1, 2, "trees"), (1, 2, "model")]
)
def test_ranks_give_the_plain_tokens(
    tiny_llama, scripted, plain, free_drafts, tp_size, pp_size, drafter
):
    """Real processes, with pauses, reuse, adapters, grammars, beams and drafts."""
    prompts, params, expected = map(list, zip(*plain[tp_size::2], strict=True))
    settings = {
        "tensor_parallel_size": tp_size,
        "pipeline_parallel_size": pp_size,
        "speculative_config": LookaheadDecodingConfig(),
        "lora_config": LoraConfig(max_lora_rank=16, max_loras=1),
    }
    if drafter == "model":  # It writes to pages ahead of steps that may still save them.
        settings["speculative_config"] = DraftTargetDecodingConfig(speculative_model_dir=tiny_llama)
        settings["cache"] = {"host_cache_size": 2**20}
    limits = {"max_seq_len": MAX_SEQ_LEN, "max_num_tokens": 37, "page_size": 4, "cache_tokens": 128}
    with start_llm(tiny_llama, tokenizer=scripted, **settings, **limits) as llm:
        results = run(llm, prompts, params, streaming=False)
        stats = llm.stats()
    for got, wanted in zip(chain(*results), chain(*expected), strict=True):
        assert got[0] == wanted[0]
        assert got[1] == pytest.approx(wanted[1], abs=1e-3)
    assert stats.total_accepted_tokens and stats.total_cached_tokens and stats.total_pauses
