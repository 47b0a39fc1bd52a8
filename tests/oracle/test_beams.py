"""Beams equal transformers', alone and in a crowd, whatever happens to their pages."""

import random

import pytest
import torch

from stoker import SamplingParams
from tests.support.oracle import load_oracle, oracle_logits, start_llm


def draw_search(rng):
    width = rng.randint(2, 5)
    options = {
        "repetition_penalty": 1.4,
        "no_repeat_ngram_size": 2,
        "min_tokens": 5,
        "length_penalty": rng.choice([-1.0, 0.0, 2.0]),
        "early_stopping": rng.choice([True, "never"]),
    }
    params = SamplingParams(
        use_beam_search=True,
        best_of=width,
        n=rng.randint(1, width),
        max_tokens=rng.randint(6, 14),
        stop_token_ids=rng.sample(range(256), rng.choice([1, 30])),
        **{name: value for name, value in options.items() if rng.random() < 0.4},
    )
    return rng.choices(range(256), k=rng.randint(1, 20)), params


def their_beams(oracle, prompt, params):
    stop_ids = list(params.stop_token_ids)
    rows = oracle.generate(
        torch.tensor([prompt]),
        do_sample=False,
        num_beams=params.best_of,
        num_return_sequences=params.n,
        max_new_tokens=params.max_tokens,
        min_new_tokens=params.min_tokens,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        length_penalty=1.0 if params.length_penalty is None else params.length_penalty,
        early_stopping=params.early_stopping,
        repetition_penalty=params.repetition_penalty,
        no_repeat_ngram_size=params.no_repeat_ngram_size,
    )[:, len(prompt) :].tolist()
    ends = [next((i + 1 for i, token in enumerate(row) if token in stop_ids), None) for row in rows]
    return [row[:end] for row, end in zip(rows, ends, strict=True)]


@pytest.fixture(scope="module")
def searches(tiny_llama):
    oracle, rng = load_oracle(tiny_llama), random.Random(0)
    drawn = [draw_search(rng) for _ in range(30)]
    return [(prompt, params, their_beams(oracle, prompt, params)) for prompt, params in drawn]


@pytest.mark.parametrize(
    "settings",
    [
        {"page_size": 4},
        {"page_size": 8, "reuse": False, "disable_overlap_scheduler": True},
        {"page_size": 4, "cache_tokens": 48, "max_seq_len": 40, "max_batch_size": 3},
    ],
)
def test_beams_equal_transformers(tiny_llama, searches, settings):
    prompts, params, expected = map(list, zip(*searches, strict=True))
    assert len({len(beam) for beams in expected for beam in beams}) > 8
    with start_llm(tiny_llama, **settings) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        assert [[each.token_ids for each in result.outputs] for result in results] == expected
        assert llm.stats().num_used_pages == 0


def test_a_beam_reports_the_models_own_logprobs(tiny_llama):
    prompt = [3, 1, 4, 1, 5]
    params = SamplingParams(
        use_beam_search=True, n=3, max_tokens=6, logprobs=1, prompt_logprobs=0, logit_bias={7: 3}
    )
    with start_llm(tiny_llama, page_size=4) as llm:
        outputs = llm.generate(prompt, params, use_tqdm=False).outputs
    oracle = load_oracle(tiny_llama)
    for output in outputs:
        ids = prompt + output.token_ids
        wanted = oracle_logits(oracle, ids).log_softmax(1)[range(10), ids[1:]].tolist()
        places = output.prompt_logprobs[1:] + output.logprobs
        got = [place[token].logprob for place, token in zip(places, ids[1:], strict=True)]
        assert got == pytest.approx(wanted, abs=1e-3)
