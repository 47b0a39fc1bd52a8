"""Sequences that share a prompt: siblings and beams."""

import pytest

from stoker.core.request import Beams, Request, Sampler
from tests.support.fake_worker import Transcript, assert_at_rest, fake_engine, plain_output

PROMPT = [1, 2, 3] * 6


def siblings(beams=None, max_tokens=26):
    return [Request(i, PROMPT, max_tokens, Sampler(seed=i), beams=beams) for i in (1, 2, 3)]


def beams(max_tokens=12):
    return siblings(Beams(1, 3, 1.0, False), max_tokens)


@pytest.mark.parametrize("max_num_tokens", [8, 64])
def test_siblings_compute_their_prompt_once_and_hold_up_nobody(max_num_tokens):
    engine, worker = fake_engine(max_num_tokens=max_num_tokens)
    stranger = Request(4, [9, 9], 1)
    transcript = Transcript(engine).run([*siblings(max_tokens=1), stranger])
    assert sum(worker.step_sizes) == 18 + 2 + 2 + 2
    assert 4 in [request.id for _, request in worker.plans[0].admitted] or max_num_tokens == 8
    for request in siblings(max_tokens=1):
        assert transcript.result(request.id) == plain_output(request, 64)


@pytest.mark.parametrize("reuse", [True, False])
def test_a_beam_computes_one_token_a_round_and_leaves_no_last_page_behind(reuse):
    engine, worker = fake_engine(reuse=reuse, num_pages=64)
    Transcript(engine).run(beams())
    assert sum(worker.step_sizes) == 18 + 3 * 11
    assert engine.stats().total_prompt_tokens == 18
    assert not [key for key in engine._scheduler._table.index._pages if key.startswith(b"last")]


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("family", [siblings, beams])
def test_a_family_can_be_cancelled_at_every_moment(family, overlap):
    settings = {"num_pages": 20, "max_num_tokens": 8, "max_seq_len": 48, "overlap": overlap}
    neighbour = Request(0, [7] * 11, stop_ids=[99])
    engine, _ = fake_engine(**settings)
    whole = Transcript(engine).run([neighbour, *family()])
    roomy = Transcript(fake_engine()[0]).run(family())
    assert [whole.result(i) for i in (1, 2, 3)] == [roomy.result(i) for i in (1, 2, 3)]
    assert engine.stats().total_pauses > 0 or family is beams

    for moment in range(whole.num_steps):
        engine, _ = fake_engine(**settings)
        engine.submit([neighbour, *family()])
        transcript = Transcript(engine)
        for _ in range(moment):
            transcript.step()
        unfinished = {1, 2, 3} - transcript.finishes.keys()
        engine.cancel([1, 2, 3])
        transcript.run()
        assert {i for i in (1, 2, 3) if transcript.result(i)[1] == "cancelled"} == unfinished
        assert transcript.result(0) == plain_output(neighbour, 48)
        assert_at_rest(engine)
