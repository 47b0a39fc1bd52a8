"""Random traffic through random tiny engines gives the plain path's tokens and leaks nothing."""

import random

import pytest

from stoker.core.request import Request, Sampler
from tests.support.fake_worker import (
    VOCAB_SIZE,
    Transcript,
    assert_at_rest,
    fake_engine,
    plain_output,
)

POLICIES = ["max_utilization", "guaranteed_no_evict"]


def draw_settings(rng, policy):
    page_size = rng.choice([1, 2, 4, 8])
    max_seq_len = rng.randint(8, 72)
    max_batch_size = rng.randint(1, 10)
    chunk = rng.random() < 0.8
    return {
        "num_pages": int(-(-max_seq_len // page_size) * rng.choice([1, 1, 1.3, 2, 4])),
        "page_size": page_size,
        "max_batch_size": max_batch_size,
        "max_num_tokens": max(max_batch_size, rng.randint(1, 24) if chunk else max_seq_len),
        "max_seq_len": max_seq_len,
        "policy": policy,
        "reuse": rng.random() < 0.7,
        "chunk": chunk,
        "overlap": rng.random() < 0.7,
    }


def draw_request(rng, request_id, stems, max_seq_len):
    length = rng.randint(1, rng.choice([4, max_seq_len // 2, max_seq_len - 1]))
    prompt = rng.choice(stems)[: rng.randint(0, length)]
    prompt += [rng.randrange(2) for _ in range(length - len(prompt))]
    request = Request(
        id=request_id,
        prompt_ids=prompt,
        max_tokens=rng.choice([None, 10**9, 1, rng.randint(1, 12), rng.randint(1, 40)]),
        sampler=Sampler(seed=rng.randrange(2)),
        stop_ids=rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 1])),
    )
    output, _ = plain_output(request, max_seq_len)
    stems.append(prompt + output)  # Later prompts may continue this conversation.
    if rng.random() < 0.1:
        request.output_ids = output[: rng.randrange(len(output))]
    return request


def draw_twins(rng):
    window = (rng.randint(1, 12), rng.choice([0, 0, 1, 5]), rng.choice([0, 1, 4, 9, 99]))
    return rng.choice([{"window": window}, {"num_snapshots": rng.choice([1, 3, 30])}])


def run_random_traffic(seed, policy):
    rng = random.Random(seed)
    settings = draw_settings(rng, policy) | (draw_twins(rng) if seed % 2 else {})
    max_seq_len = settings["max_seq_len"]
    engine, _ = fake_engine(**settings)
    transcript = Transcript(engine)
    stems = [[rng.randrange(2) for _ in range(max_seq_len)]]
    requests = [draw_request(rng, index, stems, max_seq_len) for index in range(20)]
    arrival_rate, cancel_rate = rng.choice([0.1, 0.5, 0.9]), rng.choice([0, 0.02, 0.2])
    unsent, cancelled = requests[::-1], set()

    while unsent or engine.has_work:
        while unsent and rng.random() < arrival_rate:
            engine.submit([unsent.pop()])
        victim = rng.randrange(len(requests) + 2)
        if rng.random() < cancel_rate:
            engine.cancel([victim])
            if victim < len(requests) - len(unsent) and victim not in transcript.finishes:
                cancelled.add(victim)
        transcript.step()
        assert transcript.num_steps < 5000, "the engine is stuck"

    for request in requests:
        tokens, reason = plain_output(request, max_seq_len)
        if request.id in cancelled:
            tokens, reason = tokens[: len(transcript.result(request.id)[0])], "cancelled"
        assert transcript.result(request.id) == (tokens, reason), (seed, settings)
    stats = engine.stats()
    assert stats.total_output_tokens == sum(map(len, transcript.tokens.values()))
    assert stats.total_cached_tokens == sum(
        finish.num_cached_tokens for finish in transcript.finishes.values()
    )
    assert_at_rest(engine)
    return stats


@pytest.mark.parametrize("policy", POLICIES)
def test_random_traffic_gives_the_plain_output(policy):
    runs = [run_random_traffic(seed, policy) for seed in range(120)]
    for half in (runs[0::2], runs[1::2]):
        assert sum(stats.total_cached_tokens for stats in half) > 500
    num_pauses = sum(stats.total_pauses for stats in runs)
    assert num_pauses > 30 if policy == "max_utilization" else num_pauses == 0


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("policy", POLICIES)
def test_cancellation_at_every_moment(policy, overlap):
    """The victim is queued, part-way through its prompt, decoding, paused and in its last step."""
    settings = {"num_pages": 24, "max_num_tokens": 8, "max_seq_len": 48, "reuse": False}
    requests = [Request(index, [index] * 11, max_tokens=30) for index in range(3)]
    expected = [plain_output(request, 48) for request in requests]
    engine, _ = fake_engine(**settings, policy=policy, overlap=overlap)
    num_steps = Transcript(engine).run(requests).num_steps
    assert (engine.stats().total_pauses > 0) == (policy == "max_utilization")

    for moment in range(num_steps):
        engine, _ = fake_engine(**settings, policy=policy, overlap=overlap)
        engine.submit(requests)
        transcript = Transcript(engine)
        for _ in range(moment):
            transcript.step()
        reason = "length" if 2 in transcript.finishes else "cancelled"
        num_delivered = len(transcript.tokens.get(2, []))
        engine.cancel([2, 2])
        transcript.run()
        assert transcript.result(2) == (expected[2][0][:num_delivered], reason)
        assert [transcript.result(0), transcript.result(1)] == expected[:2]
        assert_at_rest(engine)
