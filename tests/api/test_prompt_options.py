import pytest

from stoker import LLM, SamplingParams
from tests.support.scripted import PLAIN, THINK


@pytest.fixture(scope="module")
def llm(scripted):
    with LLM(scripted, max_seq_len=128) as llm:
        yield llm


@pytest.mark.parametrize(("limit", "num_kept"), [(3, 3), (-1, 118)])
def test_truncating_keeps_the_end(llm, limit, num_kept):
    params = SamplingParams(max_tokens=10, truncate_prompt_tokens=limit)
    result = llm.generate("x" * 500 + PLAIN, params, use_tqdm=False)
    assert len(result.prompt_token_ids) == num_kept
    assert result.outputs[0].text == "Hello there, Zürich"


def test_the_output_can_include_the_prompt(llm):
    params = SamplingParams(max_tokens=3, exclude_input_from_output=False)
    whole = llm.generate(f"é{PLAIN}", params, use_tqdm=False)
    output = whole.outputs[0]
    assert (output.text, output.token_ids[:-3]) == ("é1Hello there", whole.prompt_token_ids)
    text, ids = "", []
    for step in llm.generate_async(f"é{PLAIN}", params, streaming=True):
        text += step.outputs[0].text_diff
        ids += step.outputs[0].token_ids_diff
    assert (text, ids) == (output.text, output.token_ids)


def test_a_choice_that_starts_late_shows_the_prompt_once(scripted):
    params = SamplingParams(max_tokens=3, n=2, exclude_input_from_output=False)
    texts, ids = ["", ""], [[], []]
    with LLM(scripted, max_batch_size=1, device="cpu") as llm:
        for step in llm.generate_async(PLAIN, params, streaming=True):
            for output in step.outputs:
                texts[output.index] += output.text_diff
                ids[output.index] += output.token_ids_diff
    assert (texts, ids) == (["1Hello there"] * 2, [each.token_ids for each in step.outputs])


def test_continuing_a_message(llm):
    messages = [{"role": "user", "content": THINK}, {"role": "assistant", "content": PLAIN}]
    result = llm.chat(messages, use_tqdm=False, continue_final_message=True)
    assert result.prompt.endswith("<assistant>1")
    assert result.outputs[0].text == "Hello there, Zürich"
