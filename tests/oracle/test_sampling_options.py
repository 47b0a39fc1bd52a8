"""Sampling options mean what OpenAI says, or else what transformers' processors do."""

from collections import Counter

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from stoker import SamplingParams
from tests.support.oracle import generate, load_oracle, oracle_logits, start_llm

PROMPT = [7, 99, 3, 200, 41, 7, 18, 150, 64, 5, 222, 31]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with start_llm(tiny_llama, cache_tokens=4096) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return load_oracle(tiny_llama)


def complete(llm, **options):
    return generate(llm, [PROMPT], SamplingParams(**{"max_tokens": 60} | options))[0]


def oracle_completion(oracle, **options):
    ids = oracle.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=60, **options)
    return ids[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("penalty", [0.7, 1.4])
def test_repetition_penalty(llm, oracle, penalty):
    output = complete(llm, repetition_penalty=penalty)
    assert output == oracle_completion(oracle, repetition_penalty=penalty) != complete(llm)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.8), (-1.0, 0.4), (0.3, -0.5)])
def test_presence_and_frequency_penalties_count_the_output_alone(llm, oracle, presence, frequency):
    output = complete(llm, presence_penalty=presence, frequency_penalty=frequency)
    logits = oracle_logits(oracle, PROMPT + output[:-1])[len(PROMPT) - 1 :]
    drawn = torch.nn.functional.one_hot(torch.tensor(output), logits.shape[1])
    counts = drawn.cumsum(0) - drawn
    assert output == (logits - frequency * counts - presence * (counts > 0)).argmax(-1).tolist()
    assert output != complete(llm)


@pytest.mark.parametrize("min_tokens", [0, 3, 4, 20])
def test_no_stop_id_is_drawn_before_min_tokens(llm, oracle, min_tokens):
    stop_id = complete(llm)[3]
    expected = oracle_completion(oracle, eos_token_id=stop_id, min_new_tokens=min_tokens)
    output = complete(llm, stop_token_ids=[stop_id], min_tokens=min_tokens)
    assert output == expected
    assert (len(output) == 4) == (min_tokens < 4)


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.4}, [TopPLogitsWarper(0.4)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 1.5, "top_k": 12, "top_p": 0.7, "min_p": 0.1},
            [
                TemperatureLogitsWarper(1.5),
                TopKLogitsWarper(12),
                TopPLogitsWarper(0.7),
                MinPLogitsWarper(0.1),
            ],
        ),
    ],
)
def test_draws_follow_the_warped_distribution(llm, oracle, options, warpers):
    num_draws = 1500
    logits = oracle_logits(oracle, PROMPT)[-1:]
    expected = LogitsProcessorList(warpers)(torch.tensor([PROMPT]), logits)[0].softmax(-1)
    params = [SamplingParams(max_tokens=1, seed=seed, **options) for seed in range(num_draws)]
    counts = Counter(token for (token,) in generate(llm, [PROMPT] * num_draws, params))

    assert all(expected[token] > 0 for token in counts)
    observed = torch.tensor([counts[token] for token in range(len(expected))])
    deviation = (num_draws * expected * (1 - expected)).sqrt()
    assert ((observed - num_draws * expected).abs() <= 4 * deviation + 2).all()


def test_a_seed_repeats_and_its_absence_does_not(llm):
    first, again, other = (complete(llm, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert complete(llm, temperature=1.0) != complete(llm, temperature=1.0)
