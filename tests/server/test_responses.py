import itertools
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import CALLS, ENDLESS, NAMESPACED, PATCH, PLAIN, THINK

EVENT = TypeAdapter(ResponseStreamEvent)
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
TOOLS = [
    {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False},
    {"type": "function", "name": "clock", "parameters": None, "strict": None},
    {"type": "custom", "name": "patch", "format": GRAMMAR},
    {"type": "web_search"},
]


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def summary(response):
    return [(getattr(item, "name", item.type), text_of(item)) for item in response.output]


@pytest.fixture
def respond(openai_client):
    def respond(input, **options):
        """The whole response, after checking that a stream's events add up to the same."""
        options = {"model": "m", "input": input, **options}
        whole = Response.model_validate(openai_client.responses.create(**options).to_dict())
        stream = openai_client.responses.create(**options, stream=True)
        events = [EVENT.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
        final = events[-1].response
        assert summary(final) == summary(whole)
        assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
        for item in final.output:
            deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
            assert "".join(deltas) == text_of(item)
        return whole

    return respond


def test_text_and_reasoning(respond, openai_client):
    response = respond(THINK, reasoning={"effort": "high"}, metadata={"a": "b"})
    assert summary(response) == [("reasoning", "Let me see."), ("message", "It is four.")]
    assert (response.status, response.metadata) == ("completed", {"a": "b"})
    assert response.usage.output_tokens_details.reasoning_tokens == 4
    with openai_client.responses.stream(model="m", input=THINK) as stream:
        assert stream.get_final_response().output_text == "It is four."


def test_running_out_of_tokens(respond):
    response = respond(ENDLESS, max_output_tokens=3)
    assert (response.output_text, response.output[0].status) == (" on and on", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_function_and_custom_calls(respond):
    assert summary(respond(CALLS, tools=TOOLS)) == [
        ("message", "Checking."),
        ("weather", '{"city": "Zürich", "days": 2}'),
        ("clock", "{}"),
    ]
    (call,) = respond(PATCH, tools=TOOLS).output
    assert (call.type, call.input) == ("custom_tool_call", "+a\n-b")


def test_tools_in_a_namespace(respond):
    clock = {"type": "function", "name": "clock"}
    tools = [{"type": "namespace", "name": "home", "description": "", "tools": [clock]}]
    (call,) = respond(NAMESPACED, tools=tools).output
    assert (call.namespace, call.name) == ("home", "clock")


def test_what_cannot_run_here_is_reported(scripted_server, openai_client):
    raw = openai_client.responses.with_raw_response.create(
        model="m", input=PLAIN, tools=TOOLS, store=False, reasoning={"summary": "auto"}
    )
    ignored = raw.headers["X-Stoker-Ignored-Fields"]
    assert ignored == "reasoning.summary, tools.format, tools.web_search"
    assert scripted_server.log.count("'tools.web_search'") == 1


def test_an_agents_later_turns_reuse_the_prompt(openai_client):
    options = {"model": "m", "instructions": "Work with care. " * 150, "tools": TOOLS}
    items = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": PATCH}]
    usages = []
    for cue in (THINK, PLAIN, PLAIN):
        response = openai_client.responses.create(**options, input=items)
        counted = openai_client.responses.input_tokens.count(**options, input=items)
        assert counted.input_tokens == response.usage.input_tokens
        usages.append(response.usage)
        items += response.output
        if (last := response.output[-1]).type == "custom_tool_call":
            items.append(
                {"type": "custom_tool_call_output", "call_id": last.call_id, "output": cue}
            )
        else:
            items.append({"role": "system", "content": "The time has changed."})
            items.append({"role": "user", "content": [{"type": "input_text", "text": cue}]})
    for earlier, later in itertools.pairwise(usages):
        assert later.input_tokens > earlier.input_tokens
        assert later.input_tokens_details.cached_tokens >= 0.9 * later.input_tokens


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
    ],
)
def test_refusals_name_the_field(scripted_server, fields, param):
    status, _, body = scripted_server.fetch("/v1/responses", {"input": PLAIN} | fields)
    assert (status, json.loads(body)["error"]["param"]) == (400, param)


def test_a_full_context_has_the_code_that_agents_look_for(openai_client):
    with pytest.raises(openai.BadRequestError) as raised:
        openai_client.responses.create(model="m", input="x" * 5000)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
