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
    with Server(folder, *flags, "--tokens-per-block", "8") as server:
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
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32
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
        ({"n": 2}, "n"),
        ({"logprobs": 0}, "logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 64}]}, "messages"),
        ({"messages": QUESTION, "tools": [{"type": "function"}]}, "tools[0].function"),
        ({"messages": QUESTION, "tool_choice": "required"}, "tool_choice"),
        ({"messages": QUESTION, "response_format": {"type": "json_object"}}, "response_format"),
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
