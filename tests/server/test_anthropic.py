import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import CALLS, ENDLESS, PLAIN, THINK

EVENT = TypeAdapter(RawMessageStreamEvent)
TOOLS = [
    {"name": "weather", "description": "The forecast.", "input_schema": {"type": "object"}},
    {"name": "clock", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}},
    {"type": "web_search_20250305", "name": "web_search"},
]


def ask(cue):
    return [{"role": "user", "content": cue}]


def summary(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    blocks = [(block.type, getattr(block, fields[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def prompt_size(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


@pytest.fixture
def send(anthropic_client):
    def send(messages, **options):
        """The blocks, stop reason and stop sequence, which streaming must not change."""
        options = {"model": "m", "messages": messages, "max_tokens": 50, **options}
        whole = Message.model_validate(anthropic_client.messages.create(**options).to_dict())
        for event in anthropic_client.messages.create(**options, stream=True):
            EVENT.validate_python(event.to_dict())
        with anthropic_client.messages.stream(**options) as stream:
            streamed = stream.get_final_message()
        assert summary(streamed) == summary(whole)
        assert prompt_size(streamed.usage) == prompt_size(whole.usage)
        assert streamed.usage.output_tokens == whole.usage.output_tokens
        return summary(whole)

    return send


def test_each_way_to_end(send):
    assert send(ask(PLAIN)) == ([("text", "Hello there, Zürich")], "end_turn", None)
    assert send(ask(ENDLESS), max_tokens=2) == ([("text", " on and")], "max_tokens", None)
    assert send(ask(PLAIN), stop_sequences=["Hel"]) == ([("text", "")], "stop_sequence", "Hel")
    assert send(ask("x" * 4040 + ENDLESS))[1] == "model_context_window_exceeded"


def test_thinking(send):
    expected = [("thinking", "Let me see."), ("text", "It is four.")]
    assert send(ask(THINK), thinking={"type": "adaptive"})[0] == expected
    assert send(ask(THINK), thinking={"type": "enabled", "budget_tokens": 49})[0] == expected


def test_thinking_is_off_until_asked_for(anthropic_client):
    def count(**options):
        counted = anthropic_client.messages.count_tokens(model="m", messages=ask(PLAIN), **options)
        return counted.input_tokens

    thinking = count(thinking={"type": "adaptive"})
    assert count() == count(thinking={"type": "disabled"}) == thinking + len("none(no thinking)")
    assert count(output_config={"effort": "low"}) == thinking + len("low")


def test_tool_use(send):
    blocks = [("text", "Checking."), ("tool_use", {"city": "Zürich", "days": 2}), ("tool_use", {})]
    assert send(ask(CALLS), tools=TOOLS) == (blocks, "tool_use", None)
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert send(ask(CALLS), tools=TOOLS, tool_choice=one)[0] == blocks[:2]


def test_a_last_assistant_message_is_continued(send):
    messages = [*ask(THINK), {"role": "assistant", "content": f"Script {PLAIN}"}]
    assert send(messages)[0] == [("text", "Hello there, Zürich")]


def test_an_agents_later_turns_reuse_the_prompt(anthropic_client):
    messages = ask(CALLS)
    for turn, cue in enumerate((THINK, PLAIN, PLAIN)):
        lines = (f"x-anthropic-billing-header: cch={turn};", "Mind the details. " * 150)
        system = [{"type": "text", "text": line} for line in lines]
        options = {"model": "m", "system": system, "messages": messages, "tools": TOOLS}
        raw = anthropic_client.beta.messages.with_raw_response.create(**options, max_tokens=50)
        assert raw.headers["X-Stoker-Ignored-Fields"] == "tools.web_search_20250305"
        reply = raw.parse()
        size = anthropic_client.messages.count_tokens(**options).input_tokens
        assert prompt_size(reply.usage) == size
        assert turn == 0 or reply.usage.cache_read_input_tokens >= 0.9 * size
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "Fine."}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results or "Go on."},
            {"role": "system", "content": f"Now say {cue}"},
        ]
    assert reply.content[0].text == "Hello there, Zürich"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"messages": []}, "messages"),
        ({"messages": ask([{"type": "image"}])}, "messages[0].content[0] has the type 'image'"),
        ({"messages": ask("x" * 5000)}, "prompt is too long"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_refusals_have_anthropics_shape(anthropic_client, fields, cause):
    options = {"model": "m", "messages": ask(PLAIN), "max_tokens": 50} | fields
    with pytest.raises(anthropic.BadRequestError) as raised:
        anthropic_client.messages.create(**options, stream=True)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in body["error"]["message"]


def test_another_models_name(anthropic_client):
    with pytest.raises(anthropic.NotFoundError, match="Ask for 'm'"):
        anthropic_client.messages.count_tokens(model="other", messages=ask(PLAIN))


def test_models_have_anthropics_shape_for_its_client(anthropic_client):
    (card,) = anthropic_client.models.list()
    assert card == anthropic_client.models.retrieve("m")
    assert ModelInfo.model_validate(card.to_dict()).max_input_tokens == 4096
    with pytest.raises(anthropic.NotFoundError) as caught:
        anthropic_client.models.retrieve("other")
    assert caught.value.body["error"]["type"] == "not_found_error"
