"""Tenants' shares, priorities, and prefix pages that stay within a scope."""

import random

import pytest

from stoker.core.request import Request, Sender
from tests.support.fake_worker import Transcript, assert_at_rest, fake_engine, plain_output


def ask(number, tenant="", length=8, **sender):
    return Request(number, [1] * length, max_tokens=4, sender=Sender(tenant, **sender))


def order_of(requests):
    transcript = Transcript(fake_engine(max_batch_size=1)[0])
    transcript.run(requests)
    return list(transcript.finishes)


@pytest.mark.parametrize("reuse", [False, True])
def test_a_light_tenant_starts_next_and_not_behind_a_flood(reuse):
    engine, _ = fake_engine(max_batch_size=2, reuse=reuse)
    transcript = Transcript(engine)
    transcript.run([ask(number, "flood") for number in range(300)], until=0)
    for number in range(1000, 1005):
        num_before = len(transcript.finishes)
        transcript.run([ask(number, "light")], until=number)
        assert len(transcript.finishes) - num_before <= 5  # Itself, and those that were running.


def test_shares_are_of_tokens_and_follow_weights():
    long_and_short = [ask(n, "long", 32) for n in range(50)]
    long_and_short += [ask(n, "short", 8) for n in range(50, 100)]
    assert sum(number >= 50 for number in order_of(long_and_short)[:40]) in (29, 30, 31)
    weighted = [ask(n, "a") for n in range(50)] + [ask(n, "b", weight=3) for n in range(50, 100)]
    assert sum(number >= 50 for number in order_of(weighted)[:40]) in (29, 30, 31)


def test_priority_orders_a_tenants_own_requests_only():
    assert order_of([ask(0, priority=5), ask(1), ask(2, priority=-1), ask(3)]) == [2, 1, 3, 0]
    pushy = [ask(number, "pushy", priority=-1000) for number in range(20)]
    assert order_of([*pushy, ask(99, "modest", priority=1000)]).index(99) <= 1


def test_pages_are_shared_only_within_a_scope():
    transcript = Transcript(fake_engine()[0])
    for number, scope in enumerate([b"a" * 32, b"b" * 32, b"", b"a" * 32]):
        transcript.run([ask(number, length=20, cache_scope=scope)])
    cached = [finish.num_cached_tokens > 0 for finish in transcript.finishes.values()]
    assert cached == [False, False, False, True]


@pytest.mark.parametrize("seed", range(3))
def test_turns_change_no_output_and_leak_nothing(seed):
    draw = random.Random(seed)
    engine, _ = fake_engine(num_pages=24, page_size=2, max_batch_size=4, max_seq_len=40)
    transcript, kept = Transcript(engine), {}
    for number in range(40):
        sender = Sender(draw.choice("abc"), priority=draw.randrange(3))
        prompt = draw.choices([1, 2], k=draw.randint(1, 16))
        kept[number] = Request(number, prompt, draw.randint(1, 20), sender=sender)
        engine.submit([kept[number]])
        transcript.step()
        if draw.random() < 0.2:
            engine.cancel([kept.pop(draw.choice(list(kept))).id])
    transcript.run()
    for number, request in kept.items():
        assert transcript.result(number) == plain_output(request, 40)
    assert sum(x.num_pauses for x in transcript.finishes.values()) == engine.stats().total_pauses
    assert_at_rest(engine)
