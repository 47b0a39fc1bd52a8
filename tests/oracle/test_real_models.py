"""In float32, greedy tokens equal transformers' on published models, however they are scheduled."""

from typing import NamedTuple

import pytest
from tokenizers import Tokenizer

from stoker import SamplingParams
from tests.support.oracle import assert_greedy, generate, load_oracle, start_llm

FOX = "red fox, blue whale, green frog, red fox, blue whale, green frog, red fox,"
TEXTS = [
    "Water",
    "The capital of France is",
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years, and saw that",
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years, to light the",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
]
NUM_TOKENS = 24


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


class Batched(NamedTuple):
    folder: object
    prompts: list
    outputs: list


@pytest.fixture(scope="module", params=["smollm", "pythia", "gpt2"])
def batched(request):
    """One run of all the prompts together, checked against transformers."""
    folder = request.getfixturevalue(request.param)
    prompts = [encode(folder, text) for text in TEXTS]
    with start_llm(folder, reuse=False) as llm:
        outputs = generate(llm, prompts, NUM_TOKENS)
        assert llm.stats().total_steps == NUM_TOKENS
    oracle = load_oracle(folder)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_greedy(oracle, prompt, output)
    return Batched(folder, prompts, outputs)


def test_alone(batched):
    with start_llm(batched.folder, reuse=False, max_batch_size=1) as llm:
        assert generate(llm, batched.prompts[1:3], NUM_TOKENS) == batched.outputs[1:3]


def test_chunked_then_reused(batched):
    with start_llm(batched.folder, page_size=4, max_num_tokens=7) as llm:
        assert generate(llm, batched.prompts, NUM_TOKENS) == batched.outputs
        num_cached = llm.stats().total_cached_tokens
        halfway = [p + o[:18] for p, o in zip(batched.prompts, batched.outputs, strict=True)]
        assert generate(llm, halfway, NUM_TOKENS - 18) == [o[18:] for o in batched.outputs]
        assert llm.stats().total_cached_tokens - num_cached >= sum(len(p) - 4 for p in halfway)


def test_paused(batched):
    # Room for all to start, and to get most of the way.
    cache_tokens = sum(len(prompt) + NUM_TOKENS - 5 for prompt in batched.prompts)
    with start_llm(batched.folder, page_size=2, cache_tokens=cache_tokens, reuse=False) as llm:
        assert generate(llm, batched.prompts, NUM_TOKENS) == batched.outputs
        assert llm.stats().total_pauses > 0


def test_eight_streams_in_a_cache_for_two(smollm):
    fox = encode(smollm, FOX)
    params = SamplingParams(max_tokens=40, repetition_penalty=1.05, frequency_penalty=0.1)
    with start_llm(smollm, page_size=4, cache_tokens=128, reuse=False) as llm:
        (alone,) = generate(llm, [fox], params)
        assert generate(llm, [fox] * 8, params) == [alone] * 8
        stats = llm.stats()
    assert stats.total_pauses > 0
    assert (stats.total_prompt_tokens, stats.total_output_tokens) == (9 * 21, 9 * 40)
