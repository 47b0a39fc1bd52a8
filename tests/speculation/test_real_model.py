"""N-gram drafts on SmolLM2, whose answer to FOX repeats its prompt."""

import pytest

from stoker import LLM, NGramDecodingConfig, SamplingParams
from tests.support.texts import COMMA, FOX, FOX_11


@pytest.fixture(scope="module")
def llm(smollm):
    config = NGramDecodingConfig(max_draft_len=5)
    with LLM(smollm, dtype="float32", max_seq_len=32, speculative_config=config) as llm:
        yield llm


@pytest.mark.parametrize("max_tokens", [11, 12])
def test_drafts_stop_at_the_contexts_edge(llm, max_tokens):
    result = llm.generate(FOX, SamplingParams(max_tokens=max_tokens), use_tqdm=False)
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (FOX_11, "length")
    assert result.accepted_tokens == result.drafted_tokens >= 7


def test_an_end_inside_accepted_drafts(llm):
    params = SamplingParams(stop_token_ids=[COMMA], logprobs=0)
    result = llm.generate(FOX, params, use_tqdm=False)
    (output,) = result.outputs
    assert (output.text, len(output.token_ids), result.accepted_tokens > 1) == (
        " blue whale",
        3,
        True,
    )
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    scored = llm.generate(result.prompt_token_ids + output.token_ids, scoring, use_tqdm=False)
    for ours, plain in zip(output.logprobs, scored.outputs[0].prompt_logprobs[-3:], strict=True):
        assert [x.logprob for x in ours.values()] == pytest.approx(
            [x.logprob for x in plain.values()], abs=0.002
        )
    assert (
        len(llm.generate(FOX, SamplingParams(max_tokens=2), use_tqdm=False).outputs[0].token_ids)
        == 2
    )
