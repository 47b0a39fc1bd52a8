"""Disaggregated serving through real NIXL: engines in this process, and then servers."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import psutil
import pytest
from safetensors.torch import load_file, save_file

from stoker import KvCacheConfig
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.request import Request, Sampler, Sender
from stoker.core.transfer import KEY_VARIABLE
from stoker.engine.ranks.couriers import AllCouriers
from stoker.engine.startup import start_engine
from tests.support.servers import Router, Server, wait_for
from tests.support.texts import word_tokenizer

pytest.importorskip("nixl", reason="needs the `nixl` extra")

SAMPLER = Sampler(temperature=0.8, repetition_penalty=1.5, seed=7)  # Penalties read the prompt.
_ids = count()


def prompt(seed, length=43):
    return random.Random(seed).choices(range(256), k=length)


def engine(model, role=None, dtype="auto", **settings):
    on_host = 2**20 if role else None
    cache = KvCacheConfig(max_tokens=96, tokens_per_block=4, dtype=dtype, host_cache_size=on_host)
    limits = {"device": "cpu", "kv_cache_config": cache, "server_role": role}
    return closing(start_engine(EngineConfig(model=model, **limits | settings)))


def run(engine, prompt_ids, max_tokens=12, **fields):
    engine.submit([Request(next(_ids), prompt_ids, max_tokens, SAMPLER, **fields)])
    tokens = []
    while True:
        deltas = engine.step()
        tokens += deltas.token_ids
        if deltas.finishes:
            return tokens, deltas.finishes[0]


def offer_of(context, prompt_ids):
    return run(context, prompt_ids, 1, makes_offer=True)[1].offer


def assert_no_page_is_held(*engines):
    for each in engines:
        wait_for(lambda each=each: each.step() and not each.has_work)
        assert each.stats().num_used_pages == 0


@pytest.fixture(scope="module")
def three(tiny_llama):
    with (
        engine(tiny_llama) as local,
        engine(tiny_llama, "context", tensor_parallel_size=2) as context,
        engine(tiny_llama, "generation") as generation,
    ):
        yield local, context, generation


def test_pages_from_two_ranks_give_the_local_output(three):
    local, context, generation = three
    for ids in (prompt(0), prompt(0)[:20] + prompt(1), prompt(2, 80), prompt(3, 3)):
        tokens, finish = run(generation, ids, offer=offer_of(context, ids))
        assert tokens == run(local, ids)[0]
        assert finish.num_cached_tokens == (len(ids) - 1) // 4 * 4
        assert_no_page_is_held(context, generation)
    assert (generation.stats().total_transfers, generation.stats().total_failed_transfers) == (3, 0)


def test_ranks_offer_pages_that_they_have_brought_back_from_host_memory(three):
    local, context, generation = three
    run(context, prompt(4), 1), run(context, prompt(5, 90), 1)
    tokens, finish = run(generation, prompt(4), offer=offer_of(context, prompt(4)))
    assert (tokens, finish.num_cached_tokens) == (run(local, prompt(4))[0], 40)
    assert context.stats().total_restored_tokens >= 36
    assert_no_page_is_held(context, generation)


def test_a_pipeline_saves_pages_before_a_transfer_takes_their_place(three, tiny_llama, monkeypatch):
    (local, context, _), fetch = three, AllCouriers.fetch
    saved, sent = prompt(6, 80), prompt(7, 80)

    def fetch_at_once(self, *arguments):
        fetch(self, *arguments)
        wait_for(lambda: not self.own.results.empty())

    monkeypatch.setattr(AllCouriers, "fetch", fetch_at_once)
    with engine(tiny_llama, "generation", pipeline_parallel_size=2) as generation:
        run(generation, saved, 1)
        generation.submit([Request(-8, [1], 1)])
        generation.step()
        assert generation.plan.host_copies
        generation.submit([Request(-9, sent, 1, offer=offer_of(context, sent))])
        assert_no_page_is_held(generation, context)
        for ids in (sent, saved):
            tokens, finish = run(generation, ids)
            assert (tokens, finish.num_cached_tokens) == (run(local, ids)[0], 76)


def fine_tuned(model, folder):
    weights = load_file(shutil.copytree(model, folder / "tuned") / "model.safetensors")
    weights["model.layers.1.input_layernorm.weight"][0] += 0.01
    save_file(weights, folder / "tuned/model.safetensors")
    return folder / "tuned"


@pytest.mark.parametrize("fault", ["prompt", "tenant", "key", "cut", "expired", "format", "tuned"])
def test_an_offer_that_does_not_fit_is_computed_locally(
    three, tiny_llama, fault, monkeypatch, tmp_path
):
    (local, context, generation), ids, fields = three, prompt(fault), {}
    monkeypatch.setattr(context, "_timeout_seconds", 0.1)
    offer = offer_of(context, prompt(9) if fault == "prompt" else ids)
    with ExitStack() as stack:
        if fault == "tenant":
            fields["sender"] = Sender(cache_scope=b"x" * 32)
        elif fault == "key":
            monkeypatch.setenv(KEY_VARIABLE, "another")
        elif fault == "cut":
            offer = offer[:-1]
        elif fault == "expired":  # Its pages then hold another prompt.
            assert_no_page_is_held(context)
            run(context, prompt(10, 84))
        elif fault == "format":
            local = stack.enter_context(engine(tiny_llama, dtype="int8"))
            generation = stack.enter_context(engine(tiny_llama, "generation", dtype="int8"))
        elif fault == "tuned":
            local = stack.enter_context(engine(model := fine_tuned(tiny_llama, tmp_path)))
            generation = stack.enter_context(engine(model, "generation"))
        failures = generation.stats().total_failed_transfers
        tokens, finish = run(generation, ids, offer=offer, **fields)
        assert (tokens, finish.num_cached_tokens) == (run(local, ids)[0], 0)
        assert generation.stats().total_failed_transfers == failures + 1
        assert_no_page_is_held(context, generation)


@pytest.mark.parametrize("num_steps", [0, 1])
def test_cancelling_a_transfer_frees_both_sides(three, num_steps):
    _, context, generation = three
    ids = prompt(20 + num_steps)
    generation.submit([Request(-9, ids, offer=offer_of(context, ids))])
    assert context.stats().num_used_pages == 10
    for _ in range(num_steps):
        generation.step()
    generation.cancel([-9])
    assert [finish.reason for finish in generation.step().finishes] == ["cancelled"]
    assert_no_page_is_held(generation, context)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server_role": "both"}, "server_role must be one of"),
        ({"kv_cache_config": KvCacheConfig(enable_block_reuse=False)}, "needs block reuse"),
    ],
)
def test_what_cannot_be_handed_over(settings, message):
    with pytest.raises(ConfigError, match=message):
        engine("model", "generation", **settings)


def test_servers_hand_over_and_outlive_a_context_server(tiny_llama, three, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    word_tokenizer([f"▁w{index}" for index in range(256)]).save(str(model / "tokenizer.json"))
    flags = ["--served-model-name", "m", "--allow-routing", "--device", "cpu"]
    flags += ["--tokens-per-block", "4", "--max-restarts", "0", "--server_role"]
    servers = [Server(model, *flags, "context"), Server(model, *flags, "generation", "--tp_size=2")]

    def ask(server, ids, handing=None, status=200):
        body = {"model": "m", "prompt": ids, "max_tokens": 12, "return_token_ids": True, "seed": 7}
        body |= {"temperature": 0.8, "repetition_penalty": 1.5, "disaggregated_params": handing}
        reply = server.fetch("/v1/completions", body)
        assert reply[0] == status, reply[2]
        answer = json.loads(reply[2])
        if status != 200:
            return answer["error"]["message"]
        (choice,), usage = answer["choices"], answer["usage"]
        if server is context:
            return choice["disaggregated_params"] | {"request_type": "generation_only"}
        assert choice["token_ids"] == run(three[0], ids)[0]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def used_pages(server):
        metrics = server.metrics()
        return round(metrics["trtllm_kv_cache_utilization"] * metrics["trtllm_kv_cache_max_blocks"])

    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.__exit__)
        context, generation = (server.__enter__() for server in servers)
        router = stack.enter_context(Router(servers, "--min-context-tokens", "20"))
        only_context = {"request_type": "context_only"}
        assert ask(generation, prompt(30), ask(context, prompt(30), only_context)) == 40
        assert "--server-role context" in ask(generation, prompt(30), only_context, 400)
        assert "--server-role context" in ask(router, prompt(30), only_context, 400)
        assert (ask(router, prompt(31)), ask(router, prompt(32, 19))) == (40, 0)
        assert generation.metrics()["stoker_transfers_total"] == 2
        wait_for(lambda: used_pages(context) == 0)

        handing = ask(context, prompt(33), only_context)
        (process,) = psutil.Process(context.process.pid).children()
        process.suspend()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(ask, generation, prompt(33), handing)
            wait_for(lambda: used_pages(generation) == 10)  # The transfer is under way.
            process.kill()
            assert reply.result() == 0
        assert ask(router, prompt(34)) == 0
        assert generation.metrics()["stoker_failed_transfers_total"] == 1
        wait_for(lambda: used_pages(generation) == 0)
