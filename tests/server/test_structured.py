"""Structured output, forced calls and thinking budgets, on every protocol."""

import json
import re
from typing import Literal

import msgspec
import pydantic
import pytest

from stoker import LLM, RequestError, SamplingParams
from stoker.api.memory import within_memory
from stoker.core.images import Image
from stoker.core.request import Request
from stoker.core.rules import Rules
from stoker.engine.wire import Submit
from stoker.protocols.job import ServedModel
from stoker.protocols.openai.completions import CompletionBody
from tests.support.scripted import CALLS, PLAIN, THINK

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Forecast(pydantic.BaseModel):
    model_config = {"extra": "forbid"}
    city: Literal["Zürich", "Bern"]
    wet: bool


SCHEMA = Forecast.model_json_schema()
WEATHER = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": each} for each in ({"name": "clock"}, WEATHER)]


def ask(cue):
    return [{"role": "user", "content": f"Say {cue}"}]


@pytest.mark.parametrize("cue", [PLAIN, THINK])
def test_each_client_parses_an_answer_that_follows_the_thinking(
    openai_client, anthropic_client, cue
):
    reply = openai_client.chat.completions.parse(
        model="m", messages=ask(cue), response_format=Forecast, n=2
    )
    for choice in reply.choices:
        assert isinstance(choice.message.parsed, Forecast)
        assert cue == PLAIN or choice.message.reasoning == "Let me see."
    with openai_client.responses.stream(model="m", input=ask(cue), text_format=Forecast) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Forecast)
    message = anthropic_client.messages.create(
        model="m",
        messages=ask(cue),
        max_tokens=500,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
    )
    Forecast.model_validate_json(message.content[-1].text)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", 'say "no"']}}, 'yes|say "no"'),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9] ("b" | "c")'}}, r"a\d[bc]"),
        ({"guided_grammar": 'start: "x" NUMBER\nNUMBER: /[1-3]{2}/'}, "x[1-3]{2}"),
        ({"guided_regex": r"\d{3}/\w"}, r"[0-9]{3}/[0-9A-Za-z_]"),
        ({"guided_json": json.dumps({"enum": [1, None]})}, "1|null"),
        ({"response_format": {"type": "regex", "regex": "é{2}"}}, "éé"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"92": 100}}, r"\{\}"),
    ],
)
def test_every_spelling_of_a_format(scripted_server, fields, pattern):
    fields = {"prompt": PLAIN, "max_tokens": 50, "stop": "1", **fields}
    _, headers, body = scripted_server.fetch("/v1/completions", fields)
    (choice,) = json.loads(body)["choices"]
    assert re.fullmatch(pattern, choice["text"])
    assert (choice["finish_reason"], headers["X-Stoker-Ignored-Fields"]) == ("stop", "stop")


def test_a_call_can_be_forced_on_every_protocol(openai_client, anthropic_client):
    options = {"model": "m", "messages": ask(THINK), "tools": TOOLS}
    named = {"type": "function", "function": {"name": "weather"}}
    with openai_client.chat.completions.stream(**options, tool_choice=named, n=2) as stream:
        for choice in stream.get_final_completion().choices:
            (call,) = choice.message.tool_calls
            Forecast.model_validate_json(call.function.arguments)
            assert (call.function.name, choice.finish_reason) == ("weather", "tool_calls")
            assert choice.message.reasoning == "Let me see."
    (choice,) = openai_client.chat.completions.create(**options, tool_choice="required").choices
    assert choice.message.tool_calls and choice.message.content is None

    response = openai_client.responses.create(
        model="m",
        input=PLAIN,
        tools=[{"type": "function", **WEATHER}],
        tool_choice={"type": "function", "name": "weather"},
    )
    Forecast.model_validate_json(response.output[-1].arguments)
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any"}):
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        message = anthropic_client.messages.create(
            model="m", messages=ask(PLAIN), max_tokens=2000, tools=tools, tool_choice=choice
        )
        assert message.stop_reason == "tool_use"
        Forecast.model_validate(message.content[-1].input)


def test_a_strict_tool_leaves_the_model_its_choice_but_not_its_arguments(openai_client):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]

    def answer(cue):
        options = {"model": "m", "tools": tools, "parallel_tool_calls": False, "temperature": 0}
        return (
            openai_client.chat.completions.create(**options, messages=ask(cue)).choices[0].message
        )

    assert answer(THINK).content == "It is four."
    message = answer(CALLS)
    assert message.content == "Checking."
    Forecast.model_validate_json(message.tool_calls[0].function.arguments)


def test_a_budget_closes_the_thinking(openai_client, anthropic_client):
    budget = {"thinking_token_budget": 1}
    reply = openai_client.chat.completions.create(model="m", messages=ask(THINK), extra_body=budget)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == (
        "Let me",
        "It is four.",
    )
    endless = {"thinking_token_budget": 10**30}
    reply = openai_client.chat.completions.create(
        model="m", messages=ask(THINK), extra_body=endless
    )
    assert reply.choices[0].message.reasoning == "Let me see."
    thinking = {"type": "enabled", "budget_tokens": 1}
    message = anthropic_client.messages.create(
        model="m", messages=ask(THINK), max_tokens=50, thinking=thinking
    )
    assert (message.content[0].thinking, message.content[1].text) == ("Let me", "It is four.")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bad_words": ["x" * 1000] * 4000}, "characters in all"),
        ({"n": 128, "logprobs": 100, "max_tokens": 4000}, "at most 822 tokens"),
        ({"prompt": "x" * 4000, "n": 128, "echo": True, "logprobs": 100}, "Split it up"),
    ],
)
def test_a_small_request_cannot_take_all_the_memory(scripted_server, fields, cause):
    status, _, body = scripted_server.fetch("/v1/completions", {"prompt": "1", **fields})
    assert status == 400 and cause in body


@pytest.mark.parametrize(("has_beams", "idle"), [(True, "temperature"), (False, "length_penalty")])
def test_options_that_beams_or_their_absence_void_are_reported(scripted_server, has_beams, idle):
    fields = {"prompt": PLAIN, "use_beam_search": has_beams, "temperature": 1, "length_penalty": 2}
    assert scripted_server.fetch("/v1/completions", fields)[1]["X-Stoker-Ignored-Fields"] == idle


def test_logprobs_are_refused_where_there_is_no_tokenizer(tiny_llama):
    with LLM(tiny_llama, skip_tokenizer_init=True) as llm:
        model = ServedModel.of("m", llm._text, llm.info)
    with pytest.raises(RequestError, match="needs a tokenizer"):
        CompletionBody(prompt=[1], logprobs=0).prepare(model, [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": r"[^\s\S]"}, "No text matches"),
        ({"guided_grammar": 'start: /[ab]/ " there" x\nx: x "c"'}, "No text matches"),
        ({"guided_grammar": 'start: "a" <|absent|>'}, "unknown special token"),
        ({"guided_grammar": 'start: "a" <[99999]>', "n": 2}, "does not fit"),
    ],
)
def test_a_stream_whose_grammar_cannot_work_is_a_400(scripted_server, fields, cause):
    fields = {"messages": ask(THINK), "stream": True, **fields}
    status, _, body = scripted_server.fetch("/v1/chat/completions", fields)
    assert status == 400 and cause in json.loads(body)["error"]["message"]


def test_an_output_with_no_limit_gets_the_one_that_its_logprobs_leave_room_for():
    def limit(**options):
        return within_memory([[1]], SamplingParams(max_tokens=None, **options), 2**17).max_tokens

    assert [limit(n=128), limit(logprobs=20), limit(n=128, logprobs=100)] == [None, None, 822]


def test_sequences_send_their_prompt_and_rules_once():
    prompts, rules = [[7] * 1000, [8] * 1000], Rules(grammar="x" * 1000)
    requests = [Request(i, prompts[i // 10], rules=rules if i < 19 else None) for i in range(20)]
    for request in requests[:10]:
        request.images = [Image(0, 1, 10, 10, bytes(300), (0, 0, 0), (1, 1, 1), b"")]
    data = msgspec.msgpack.encode(Submit.pack(requests))
    arrived = msgspec.msgpack.decode(data, type=Submit).unpack()
    assert len(data) < 5500 and arrived == requests
    assert arrived[0].prompt_ids is arrived[9].prompt_ids
