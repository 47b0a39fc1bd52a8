"""Scores, biases, bans and processors, against transformers."""

import random

import pytest
import torch

from stoker import OutputError, SamplingParams
from tests.support.oracle import generate, load_oracle, oracle_logits, start_llm

PROMPT = random.Random(0).choices(range(256), k=23)


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return load_oracle(tiny_llama)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    limits = {"max_num_tokens": 9, "max_batch_size": 4, "max_seq_len": 64}
    with start_llm(tiny_llama, page_size=4, cache_tokens=80, **limits) as llm:
        yield llm


def theirs(oracle, **options):
    ids = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, **options)
    return ids[0, len(PROMPT) :].tolist()


def ours(llm, **options):
    return generate(llm, [PROMPT], SamplingParams(max_tokens=30, **options))[0]


def test_scores_are_the_models_own_through_chunks_and_pauses(llm, oracle):
    params = SamplingParams(
        max_tokens=None,
        n=3,
        temperature=0.7,
        top_k=20,
        seed=1,
        repetition_penalty=1.5,
        logit_bias={9: 4.0},
        logprobs=3,
        prompt_logprobs=2,
        return_context_logits=True,
        return_generation_logits=True,
    )
    result = llm.generate(PROMPT, params, use_tqdm=False)
    assert llm.stats().total_pauses > 0
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    for output in result.outputs:
        ids = PROMPT + output.token_ids
        logits = oracle_logits(oracle, ids[:-1])
        torch.testing.assert_close(result.context_logits, logits[:23], atol=1e-3, rtol=0)
        torch.testing.assert_close(output.generation_logits, logits[22:], atol=1e-3, rtol=0)
        first, *places = output.prompt_logprobs + output.logprobs
        assert first is None
        rows = zip(places, ids[1:], logits.log_softmax(1), strict=True)
        for position, (place, token, row) in enumerate(rows):
            order = row.argsort(descending=True).tolist()
            assert place.keys() == {token, *order[: 2 if position < 22 else 3]}
            for each, score in place.items():
                assert score.logprob == pytest.approx(row[each].item(), abs=1e-3)
                assert score.rank == order.index(each) + 1
        own = logits.log_softmax(1)[range(22, 63), output.token_ids].sum().item()
        assert output.cumulative_logprob == pytest.approx(own, abs=1e-2)


def test_a_prompt_can_be_scored_with_no_output(llm):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, stop_token_ids=range(256))
    (output,) = llm.generate(PROMPT, params, use_tqdm=False).outputs
    assert (output.token_ids, output.finish_reason, len(output.prompt_logprobs)) == (
        [],
        "length",
        23,
    )


def test_best_of_keeps_the_likeliest_of_its_sequences(llm):
    options = {"max_tokens": 8, "temperature": 1.0, "seed": 5, "stop_token_ids": range(30)}
    every = llm.generate(PROMPT, SamplingParams(n=6, logprobs=0, **options), use_tqdm=False).outputs
    every.sort(key=lambda each: -each.cumulative_logprob / len(each.token_ids))
    params = SamplingParams(n=2, best_of=6, **options)
    (best,) = list(llm.generate_async(PROMPT, params, streaming=True))[-1:]
    assert [each.token_ids for each in best.outputs] == [each.token_ids for each in every[:2]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size(llm, oracle, size):
    looping = {"repetition_penalty": 0.2}
    output = ours(llm, no_repeat_ngram_size=size, **looping)
    assert output == theirs(oracle, no_repeat_ngram_size=size, **looping) != ours(llm, **looping)


def test_bad_ids(llm, oracle):
    plain = ours(llm)
    first = [PROMPT[-1], plain[0]]
    second = ours(llm, bad_token_ids=[first])
    bad = [first, second[3:6], [second[9]]]
    assert ours(llm, bad_token_ids=bad) == theirs(oracle, bad_words_ids=bad) != second


def test_biases_come_before_penalties(llm, oracle):
    wanted = theirs(oracle, sequence_bias=[[[7], 6.0], [[8], 5.0]], repetition_penalty=1.3)
    dense = torch.zeros(256)
    dense[7:10] = torch.tensor([2.0, 5.0, 0.0])
    assert {7, 8} < set(wanted)
    assert ours(llm, logit_bias={7: 4}, embedding_bias=dense, repetition_penalty=1.3) == wanted


def test_bans_give_way_when_nothing_else_is_left(llm):
    assert ours(llm, bad_token_ids=range(256)) == ours(llm)


def test_a_processor_sees_each_token_and_changes_the_next(llm):
    def count_up(request_id, logits, token_ids, stream, client_id):
        logits[..., (token_ids[0][-1] + 1) % 256] += 100

    assert ours(llm, logits_processor=count_up) == [(PROMPT[-1] + i) % 256 for i in range(1, 31)]


def test_a_processor_may_return_an_array(llm):
    def only_seven(request_id, logits, token_ids, stream, client_id):
        return (torch.arange(256) == 7).float().numpy()

    assert set(ours(llm, logits_processor=only_seven)) == {7}


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_a_failing_processor_fails_its_request_alone(llm, error):
    def fail_later(request_id, logits, token_ids, stream, client_id):
        if len(token_ids[0]) > 5:
            raise error("mine")

    neighbour = llm.generate_async(PROMPT, SamplingParams(max_tokens=30))
    with pytest.raises(OutputError, match=f"{error.__name__}.*mine"):
        llm.generate([1, 2], SamplingParams(logits_processor=fail_later), use_tqdm=False)
    assert neighbour.result().outputs[0].token_ids == ours(llm)
