"""What the prefix index supplies, and what it forgets first."""

from itertools import count

from stoker.core.request import Request
from tests.support.fake_worker import Transcript, fake_engine, plain_output

request_ids = count()


def num_cached(engine, prompt, max_tokens=1):
    request = Request(next(request_ids), prompt, max_tokens)
    transcript = Transcript(engine).run([request])
    assert transcript.result(request.id) == plain_output(request, 64)
    return transcript.finishes[request.id].num_cached_tokens


def test_whole_pages_are_reused_but_one_token_is_always_computed():
    engine, _ = fake_engine()
    prompt = list(range(12))
    assert num_cached(engine, prompt) == 0
    assert num_cached(engine, prompt) == 8
    assert num_cached(engine, [*prompt, 1]) == 12
    assert num_cached(engine, [*prompt[:7], 0, 0, 0]) == 4
    assert num_cached(engine, prompt[4:]) == 0  # The same tokens after another prefix.


def test_reuse_can_be_turned_off():
    engine, _ = fake_engine(reuse=False)
    assert [num_cached(engine, [1] * 12) for _ in range(2)] == [0, 0]


def test_a_next_turn_reuses_the_earlier_output():
    engine, _ = fake_engine()
    num_cached(engine, [1, 2, 3], max_tokens=10)
    output, _ = plain_output(Request(0, [1, 2, 3], 10), 64)
    assert num_cached(engine, [1, 2, 3, *output, 4]) == 12


def test_eviction_takes_the_least_recently_used_and_deepest_page():
    engine, _ = fake_engine(num_pages=8, max_seq_len=32)
    first, second = [1] * 13, [2] * 13
    for prompt in (first, second, first):
        num_cached(engine, prompt)
    num_cached(engine, [3] * 11)  # Two pages are blank, so one must go.
    assert num_cached(engine, first) == 12
    assert num_cached(engine, second) == 8


def test_a_shared_prefix_takes_room_once():
    engine, _ = fake_engine(num_pages=20, max_num_tokens=41)
    requests = [Request(index, [9] * 40 + [index], max_tokens=4) for index in range(8)]
    transcript = Transcript(engine).run(requests, max_steps=6)
    assert engine.stats().total_cached_tokens == 7 * 40
    assert all(transcript.result(request.id) == plain_output(request, 64) for request in requests)
