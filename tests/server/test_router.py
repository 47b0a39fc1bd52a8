"""A router over three real workers. The tests run in order, since the last ones end workers."""

import json
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from stoker.core.request import Request
from stoker.scheduler import journal
from stoker.scheduler.prefix import PrefixIndex, page_keys
from stoker.scheduler.sequence import Sequence
from tests.support.adapters import save_adapter
from tests.support.folders import edit_json
from tests.support.servers import Router, Server, wait_for
from tests.support.texts import word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONTEXT, SHORT_CONTEXT, LONG_PROMPT = 4096, 256, 200
SMALL_QUEUE = "--max-batch-size", "4", "--max-queue-size", "1"
ASK = {"model": "m", "prompt": [5, 9, 200], "max_tokens": 8, "seed": 3}
HI = [{"role": "user", "content": "w1 w2"}]


@pytest.fixture(scope="module")
def workers(tiny_llama, tmp_path_factory):
    """The first has a short context, the second an adapter, and the third takes long prompts."""
    folder = tmp_path_factory.mktemp("router")
    model = shutil.copytree(tiny_llama, folder / "model")
    word_tokenizer([f"▁w{index}" for index in range(256)]).save(str(model / "tokenizer.json"))
    (folder / "chat.jinja").write_text("w7 {{ messages[-1].content }}")
    edit_json(model / "config.json", max_position_embeddings=CONTEXT)
    save_adapter(tiny_llama, folder / "red", seed=0, target_modules="all-linear")
    flags = ("--served-model-name", "m", "--allow-routing", "--admin-key", "secret")
    flags += ("--tokens-per-block", "4", "--chat-template", folder / "chat.jinja")
    own = [
        ("--kv-cache-max-tokens", str(SHORT_CONTEXT), *SMALL_QUEUE),
        ("--lora", f"red={folder / 'red'}"),
        (),
    ]
    servers = [Server(model, *flags, *each, "--device", "cpu") for each in own]
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.__exit__)
        yield [server.__enter__() for server in servers]


@pytest.fixture(scope="module")
def router(workers):
    flags = ("--long-worker", workers[2].url, "--long-prompt-tokens", str(LONG_PROMPT))
    flags += ("--worker-key", "secret", "--admin-key", "admin", "--allow-joining")
    flags += ("--max-worker-wait-seconds", "0.3", "--num-frontends", "2")
    with Router(workers[:2], *flags) as router:
        yield router
        assert "Traceback" not in router.log


def post(server, path="/v1/completions", **fields):
    status, _, text = server.fetch(path, ASK | fields if "completions" in path else fields)
    assert status == 200, text
    return json.loads(text)


def served_by(router, **fields):
    """The URL of the worker that ran it, and its usage."""
    before = router.workers()
    usage = post(router, **fields)["usage"]
    after = router.workers().items()
    (url,) = [url for url, x in after if x["total_requests"] > before[url]["total_requests"]]
    return url, usage


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), 1e-3))


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2, "prompt": ["w1 w2", "w3"], "stop": "w1", "presence_penalty": 1},
        {"echo": True, "logprobs": 2},
        {"echo": True, "logprobs": 0, "max_tokens": 0},
        {"n": 2, "use_beam_search": True},
        {"best_of": 3},
        {"guided_regex": "( w1[0-9]?){3}", "stop_token_ids": [0]},
        {"model": "red"},
    ],
)
def test_a_routed_answer_is_the_workers_own(router, workers, fields):
    assert post(router, **fields)["choices"] == rounded(post(workers[1], **fields)["choices"])


def test_it_has_the_workers_template_models_and_refusals(router, workers):
    ask = {"model": "m", "messages": HI, "max_tokens": 4, "temperature": 0}
    through, direct = (post(each, "/v1/messages", **ask) for each in (router, workers[0]))
    assert through["content"] == direct["content"]
    cards = json.loads(router.fetch("/v1/models")[2])["data"]
    assert [(x["id"], x["max_model_len"]) for x in cards] == [("m", CONTEXT), ("red", CONTEXT)]
    impossible = {"guided_regex": "x", "stop_token_ids": [0], "stream": True}
    assert router.fetch("/v1/completions", ASK | impossible)[0] == 400
    assert workers[0].fetch("/admin/link/text")[0] == router.fetch("/admin/workers")[0] == 401


def test_a_prompt_goes_where_its_prefix_is_cached(router, workers):
    def cached_pages():
        return [each["cached_pages"] for each in router.workers().values()]

    for index, worker in enumerate(workers[:2]):  # The router learns of these by events alone.
        before = cached_pages()[index]
        post(worker, prompt=[30 + index] * 100, max_tokens=1)
        wait_for(lambda index=index, before=before: cached_pages()[index] != before)
    for index in (0, 0, 1, 1):
        url, usage = served_by(router, prompt=[30 + index] * 100 + [1])
        assert (url, usage["prompt_tokens_details"]["cached_tokens"]) == (workers[index].url, 100)


def test_events_keep_a_copy_of_the_index_true(monkeypatch):
    monkeypatch.setattr(journal, "_MAX_EVENTS", 6)
    index, draw, cursor, copy, held = PrefixIndex(1, True), random.Random(0), None, set(), {}
    kinds = set()
    for page in range(300):
        request = Request(0, [page, 0])
        sequence = Sequence(request, 0, 2, 2, 0)
        sequence.load_tokens()
        index.add(sequence, [page], 0, 1)
        (held[page],) = page_keys(request, 1)
        if draw.random() < 0.8:
            index.remove(evicted := draw.choice(list(held)))
            del held[evicted]
        if draw.random() < 0.3:
            events = index.events_since(cursor)
            copy = (set() if events.is_whole else copy - set(events.removed)) | set(events.added)
            cursor, kinds = events.cursor, kinds | {events.is_whole}
            assert copy == set(held.values())
    assert kinds == {False, True}


def test_adapters_lengths_and_load_decide_too(router, workers):
    assert {served_by(router, model="red")[0] for _ in range(3)} == {workers[1].url}
    assert served_by(router, prompt=[8] * LONG_PROMPT)[0] == workers[2].url
    with router.client() as client, client.completions.create(**endless(model="red")) as stream:
        next(stream)
        assert {served_by(router, prompt=[index])[0] for index in range(3)} == {workers[0].url}
    wait_for(lambda: not router.workers()[workers[1].url]["open_sequences"])
    assert workers[1].metrics()["cancelled"] >= 1


def endless(**fields):
    return ASK | {"max_tokens": CONTEXT, "stream": True} | fields


def test_an_output_that_outgrows_its_workers_context_moves_on(router, workers):
    router.workers({"url": workers[1].url, "action": "drain"})
    wait_for(lambda: workers[1].url not in router.workers())
    before = router.workers()
    texts = [post(each, max_tokens=300)["choices"][0]["text"] for each in (router, workers[2])]
    after = router.workers()
    counts = [after[url]["total_requests"] - before[url]["total_requests"] for url in after]
    assert texts[0] == texts[1] and counts == [1, 1]
    router.workers({"url": workers[1].url + "/v1/"})
    wait_for(lambda: router.workers()[workers[1].url]["ready"])


def test_a_long_prompts_time_is_prefill_and_not_queue(router):
    timings = post(router, prompt=[77] * 2000, return_perf_metrics=True)["perf_metrics"]
    assert timings["prefill_seconds"] > timings["queue_seconds"]


def test_a_router_says_why_a_worker_cannot_be_used(workers):
    command = [sys.executable, "-m", "stoker", "route", "--port", "0", "--worker", workers[0].url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "needs a key" in done.stderr


def test_a_stream_goes_on_elsewhere_when_its_worker_dies(router, workers):
    extra = {"guided_regex": "( w[0-9]?[1-9])+", "stop_token_ids": [0], "min_tokens": 600}
    ask = {"model": "m", "prompt": [8] * LONG_PROMPT, "max_tokens": 600, "seed": 1, "n": 2}
    ask |= {"frequency_penalty": 0.5, "logprobs": 1}
    expected = [each["text"] for each in post(workers[1], **ask, **extra)["choices"]]
    texts, counts, ids = ["", ""], [0, 0], set()
    before = workers[1].metrics()["stoker_output_tokens_total"]
    with router.client() as client:
        for chunk in client.completions.create(**ask, extra_body=extra, stream=True):
            (choice,) = chunk.choices
            texts[choice.index] += choice.text
            counts[choice.index] += len(choice.logprobs.tokens)
            ids.add(chunk.id)
            if sum(counts) >= 20:
                workers[2].process.kill()
    assert texts == expected and counts == [600, 600] and len(ids) == 1
    assert 0 < workers[1].metrics()["stoker_output_tokens_total"] - before <= 1180


def test_workers_drain_at_sigterm_and_then_the_router_is_not_ready(router, workers):
    expected = post(workers[1], max_tokens=250)["choices"][0]["text"]
    router.workers({"url": workers[1].url, "action": "drain"})
    # The last worker's own queue would refuse these.
    assert len(post(router, prompt=[[index] for index in range(12)])["choices"]) == 12
    with router.client() as client, client.completions.create(**endless(max_tokens=250)) as stream:
        text = next(stream).choices[0].text
        workers[0].process.terminate()
        assert text + "".join(chunk.choices[0].text for chunk in stream) == expected
    assert workers[0].process.wait(30) == 0
    wait_for(lambda: router.fetch("/health")[0] == 503)
    status, _, body = router.fetch("/v1/completions", ASK)
    assert status == 503 and "No worker could take" in body
    assert router.fetch("/health/live")[0] == 200
    router.workers({"url": workers[1].url})
    wait_for(lambda: router.fetch("/health")[0] == 200)
    assert expected.startswith(post(router)["choices"][0]["text"])


def test_a_stream_waits_for_the_only_workers_engine(router, workers):
    before = router.workers()[workers[1].url]["total_requests"]
    with router.client() as client, client.completions.create(**endless()) as stream:
        next(stream)
        workers[1].children[0].kill()
        with pytest.raises(Exception, match=r"No worker could take the request in 0\.3 seconds"):
            list(stream)
    assert router.workers()[workers[1].url]["total_requests"] == before + 1
