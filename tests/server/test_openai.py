import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.folders import edit_json, edited_copy
from tests.support.servers import Server, wait_for
from tests.support.texts import COMMA, FOX, FOX_11, QUESTION

# The client marks completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

IGNORE_EOS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    """SmolLM2, with the comma as a second EOS id and a context of 64."""
    folder = edited_copy(smollm, tmp_path_factory.mktemp("smollm"))
    edit_json(folder / "generation_config.json", eos_token_id=[2, COMMA])
    flags = ("--served_model_name", "org/smol", "--dtype=float32", "--max_seq_len", "64")
    with Server(folder, *flags, "--tokens-per-block", "4", "--max-num-tokens", "8") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def complete(client, prompt=FOX, **options):
    """The text, finish reason and number of new tokens, which streaming must not change."""
    options = {"model": "org/smol", "prompt": prompt, "temperature": 0, **options}
    whole = client.completions.create(**options)
    *chunks, last = client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    choice = whole.choices[0]
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    return choice.text, choice.finish_reason, whole.usage.completion_tokens


def test_models_and_health(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("org/smol", 64)]
    assert client.models.retrieve("org/smol").id == "org/smol"
    assert server.fetch("/health")[0] == 200
    assert server.url.startswith("http://127.0.0.1:")
    assert "KV cache" in server.log


def test_chat_whole_and_streamed(client):
    options = {"model": "org/smol", "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert whole.choices[0].message.content == "The capital of France is Paris."
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (37, 8)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as s:
        streamed = s.get_final_completion()
    choice = streamed.choices[0]
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == whole.choices[0].message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == 36
    short = client.chat.completions.create(**options, max_completion_tokens=2)
    assert short.choices[0].message.content == "The capital"


def test_several_eos_ids(client):
    assert complete(client) == (" blue whale", "stop", 3)
    assert complete(client, max_tokens=12, extra_body=IGNORE_EOS) == (FOX_11 + ",", "length", 12)
    assert complete(client, max_tokens=6, extra_body={"min_tokens": 4})[2] > 4


def test_the_edge_of_the_context(client):
    for max_tokens in (2, 3, 10**12):
        result = complete(client, [504] * 62, max_tokens=max_tokens, extra_body=IGNORE_EOS)
        assert result[1:] == ("length", 2)


def test_stop_strings(client):
    assert complete(client, stop="le, gr", extra_body=IGNORE_EOS) == (" blue wha", "stop", 4)


def test_seeded_sampling_repeats_in_a_crowd(client):
    def sample(seed):
        extras = {"top_k": 50, "min_p": 0.001, "repetition_penalty": 1.1, **IGNORE_EOS}
        return complete(client, "Once", temperature=1.5, max_tokens=5, seed=seed, extra_body=extras)

    with ThreadPoolExecutor(4) as pool:
        first, again, *others = pool.map(sample, [1, 1, 2, 3])
    assert first == again
    assert first not in others


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [504] * 64}, "prompt"),
        ({"prompt": "word " * 5000}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": 2.5}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"stop_token_ids": [10**9]}, "stop_token_ids"),
        ({"n": 0}, "n"),
        ({"n": 2, "best_of": 1}, "best_of"),
        ({"prompt": ["a"] * 17, "n": 128}, "n"),
        ({"logprobs": 101}, "logprobs"),
        *[({"logit_bias": bias}, "logit_bias") for bias in ({"a": 5}, {"49152": 5}, {"1": 101})],
        ({"bad_words": [""]}, "bad_words"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "guided_json"),
        ({"messages": QUESTION, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 64}]}, "messages"),
        ({"messages": QUESTION, "tools": [{"type": "function"}]}, "tools[0].function"),
        ({"messages": QUESTION, "tool_choice": "required"}, "tool_choice"),
        ({"messages": QUESTION, "response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_bad_fields_are_refused_by_name(server, fields, param, stream):
    if "messages" in fields:
        status, _, body = server.fetch("/v1/chat/completions", fields | {"stream": stream})
    else:
        status, _, body = server.fetch(
            "/v1/completions", {"prompt": "a", "stream": stream} | fields
        )
    error = json.loads(body)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": 1e999}', 400),
        pytest.param("/v1/completions", b"[" * 100_000, 400, id="deep"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404),
        pytest.param("/v1/completions", b" " * (32 * 2**20 + 1), 413, id="huge"),
        ("/v1/completions", None, 405),
        ("/completions", {"prompt": "a"}, 404),
    ],
)
def test_bad_requests_get_an_error_in_openais_shape(server, path, body, status):
    reply = server.fetch(path, body)
    assert reply[0] == status
    assert json.loads(reply[2])["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "advice"),
    [
        ("/chat/completions", {}, "The base URL ends in /v1"),
        ("/v1/v1/messages", {}, "The base URL ends in /v1"),
        ("/v1/chat/completion", {}, "Did you mean /v1/chat/completions?"),
        ("/v1/models/", None, "Did you mean /v1/models?"),
        ("/healthz", None, "Did you mean /health?"),
        ("/v1", None, "a chat box at /"),
        ("/v1/embeddings", {}, "Stoker generates text"),
        ("/v1/completions", b"", "is empty"),
        ("/v1/completions", b"'{prompt:a}'", "'{prompt:a}'"),
        ("/v1/completions", '{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
        ("/v1/chat/completions", {"functions": [{"name": "f"}]}, "Send each in tools"),
    ],
)
def test_a_wrong_route_or_a_mangled_body_gets_advice(server, path, body, advice):
    assert advice in json.loads(server.fetch(path, body)[2])["error"]["message"]


def test_unknown_fields_are_reported_and_neutral_ones_pass(server):
    fields = {"prompt": "a", "max_tokens": 1, "n": 1, "logprobs": None, "novel": 1, "a\r\nb": 1}
    for _ in range(2):
        status, headers, _ = server.fetch("/v1/completions", fields)
        assert (status, headers["X-Stoker-Ignored-Fields"]) == (200, "novel, a%0D%0Ab")
    assert server.log.count("'novel'") == 1


def test_each_request_is_counted_once(server, client):
    before = server.metrics()
    complete(client, stop="whale")
    complete(client, max_tokens=1)
    server.fetch("/v1/completions", {})
    wait_for(lambda: server.metrics()["vllm:num_requests_running"] == 0)
    after = server.metrics()
    outcomes = ("stop", "length", "cancelled", "rejected")
    assert [after[name] - before[name] for name in outcomes] == [2, 2, 0, 1]
    count = "stoker_time_to_first_token_seconds_count"
    assert after[count] - before[count] == 4
    assert after["vllm:num_requests_waiting"] == after["vllm:kv_cache_usage_perc"] == 0


def test_an_echoed_prompt_is_scored_in_chunks_even_when_cached(client):
    options = {"model": "org/smol", "prompt": FOX, "temperature": 0}
    client.completions.create(**options, max_tokens=1)
    whole = client.completions.create(**options, max_tokens=0, echo=True, logprobs=1)
    (choice,), scores = whole.choices, whole.choices[0].logprobs
    assert (choice.text, choice.finish_reason, whole.usage.completion_tokens) == (FOX, "length", 0)
    first, *rest = logprobs = scores.token_logprobs
    assert (first, scores.top_logprobs[0], len(rest)) == (None, None, 20)
    wanted = [-5.769, -0.270, -3.571, -0.233]
    assert [logprobs[i] for i in (7, 8, 9, 16)] == pytest.approx(wanted, abs=0.002)
    assert sum(rest) == pytest.approx(-54.26, abs=0.01)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert FOX.startswith(token, offset)

    chunks = client.completions.create(**options, max_tokens=2, echo=True, logprobs=0, stream=True)
    pieces = [chunk.choices[0].logprobs for chunk in chunks]
    assert "".join(token for piece in pieces for token in piece.tokens) == FOX + " blue whale"
    streamed = [logprob for piece in pieces for logprob in piece.token_logprobs]
    assert streamed[1:21] == pytest.approx(rest, abs=0.002)


def test_logprobs_ignore_sampling_options_and_keep_raw_bytes(server, client):
    options = {
        "model": "org/smol",
        "max_tokens": 1,
        "temperature": 0.3,
        "logit_bias": {"7042": 100},
    }
    reply = client.completions.create(**options, prompt="The capital of France is", logprobs=2)
    assert reply.choices[0].logprobs.top_logprobs[0][" Paris"] == pytest.approx(-0.7565, abs=0.002)

    options = {"model": "org/smol", "messages": QUESTION, "logprobs": True, "top_logprobs": 3}
    options |= {"extra_body": {"guided_choice": ["a🦊"]}, "temperature": 0}
    whole = client.chat.completions.create(**options).choices[0].logprobs.content
    chunks = client.chat.completions.create(**options, stream=True)
    streamed = [x for c in chunks if c.choices[0].logprobs for x in c.choices[0].logprobs.content]
    for entries in (whole, streamed):
        assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == "a🦊"
        assert entries[1].token.startswith("bytes:\\xf0")
        assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_choices_of_several_prompts_keep_their_places_and_count_each_prompt_once(server, client):
    options = {"model": "org/smol", "max_tokens": 4, "seed": 1, "n": 3, "extra_body": IGNORE_EOS}
    before = server.metrics()
    whole = client.completions.create(**options, prompt=["The", FOX], temperature=2)
    texts = [choice.text for choice in whole.choices]
    assert len(set(texts)) == 6
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (22, 24)
    assert server.metrics()["length"] == before["length"] + 2
    streamed = [""] * 3
    for chunk in client.completions.create(**options, prompt=FOX, temperature=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts[3:]

    best = client.completions.create(**options | {"n": 1}, prompt=FOX, temperature=2, best_of=3)
    assert best.choices[0].text in streamed
    assert (len(best.choices), best.usage.completion_tokens) == (1, 12)


def test_beams_and_bad_words(client):
    beams = {"use_beam_search": True}
    assert complete(client, max_tokens=9, best_of=3, extra_body=beams) == (" blue whale", "stop", 3)
    text, _, _ = complete(client, max_tokens=3, extra_body={"bad_words": ["blue whale"]})
    assert text.startswith(" blue") and not text.startswith(" blue whale")


def test_no_eos_id_is_drawn_inside_a_value(client):
    schema = {
        "type": "array",
        "items": {"type": "string", "maxLength": 9},
        "maxItems": 1,
        "minItems": 1,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    extra = {"response_format": response_format}
    text, reason, _ = complete(
        client, max_tokens=40, logit_bias={str(COMMA): 100}, extra_body=extra
    )
    assert (len(json.loads(text)), reason) == (1, "stop")
