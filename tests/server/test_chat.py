import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.scripted import CALLS, ENDLESS, PATCH, PLAIN, THINK
from tests.support.servers import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
FORECAST = '{"city": "Zürich", "days": 2}'


def ask(cue):
    return [{"role": "user", "content": f"Say {cue}"}]


def summary(completion):
    choice = completion.choices[0]
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
    thinking = getattr(choice.message, "reasoning_content", None)
    return thinking, choice.message.content or "", calls, choice.finish_reason


@pytest.fixture
def chat(openai_client):
    def chat(messages, **options):
        """The thinking, text, calls and finish reason, which streaming must not change."""
        options = {"model": "m", "messages": messages, **options}
        whole = openai_client.chat.completions.create(**options)
        ChatCompletion.model_validate(whole.to_dict())
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in openai_client.chat.completions.create(**options, stream=True):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        assert summary(state.current_completion_snapshot) == summary(whole)
        return summary(whole)

    return chat


@pytest.fixture
def post(scripted_server):
    def post(path, **fields):
        status, _, body = scripted_server.fetch(path, fields)
        assert status == 200, body
        return json.loads(body)

    return post


@pytest.fixture
def prompt_of(post):
    def prompt_of(messages, **fields):
        reply = post("/v1/chat/completions", messages=messages, return_token_ids=True, **fields)
        return post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]

    return prompt_of


def test_tool_calls(chat):
    calls = [("weather", FORECAST), ("clock", "{}")]
    assert chat(ask(CALLS), tools=TOOLS) == (None, "Checking.", calls, "tool_calls")
    assert chat(ask(CALLS), tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert chat(ask(CALLS), tools=TOOLS, max_tokens=5)[2:] == ([("weather", '{"city')], "length")
    cut = [("weather", '{"city": "Zürich", "')]
    assert chat(ask(CALLS), tools=TOOLS, stop="days")[2:] == (cut, "stop")
    assert chat(ask(CALLS), tools=TOOLS, stop="</tool_call>")[2:] == (calls[:1], "tool_calls")
    assert chat(ask(PLAIN), tools=TOOLS) == (None, "Hello there, Zürich", [], "stop")


def test_tool_choice_decides_what_the_model_is_shown(chat, prompt_of):
    assert "weather" not in prompt_of(ask(PLAIN), tools=TOOLS, tool_choice="none")
    assert chat(ask(CALLS), tools=TOOLS, tool_choice="none")[2:] == ([], "stop")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    prompt = prompt_of(ask(PLAIN), tools=TOOLS, tool_choice=allowed)
    assert "clock" in prompt and "weather" not in prompt
    with pytest.raises(openai.BadRequestError, match=r"clock.*not among the tools"):
        chat(ask(PLAIN), tools=TOOLS[:1], tool_choice=allowed)


def test_custom_tools_take_free_text(openai_client):
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    reply = openai_client.chat.completions.create(model="m", messages=ask(PATCH), tools=tools)
    message = ChatCompletion.model_validate(reply.to_dict()).choices[0].message
    assert (message.content, message.tool_calls[0].custom.input) == (None, "+a\n-b")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"to":"Zürich","a":"<1"}', '{"to": "Zürich", "a": "<1"}'), ('{"to', '"{\\"to"')],
)
def test_tool_calls_in_the_history(prompt_of, arguments, shown):
    call = {"id": "a", "type": "function", "function": {"name": "go", "arguments": arguments}}
    messages = [
        *ask(CALLS),
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": PLAIN}]},
    ]
    expected = f'<think>Hm.</think><tool_call>{{"name": "go", "arguments": {shown}}}</tool_call>'
    assert expected in prompt_of(messages, tools=TOOLS)


def test_thinking_is_kept_apart_and_counted(chat, openai_client):
    assert chat(ask(THINK)) == ("Let me see.", "It is four.", [], "stop")
    assert chat(ask(THINK), max_completion_tokens=2) == ("Let me", "", [], "length")
    usage = openai_client.chat.completions.create(model="m", messages=ask(THINK)).usage
    assert (usage.completion_tokens_details.reasoning_tokens, usage.completion_tokens) == (4, 7)


def test_reasoning_effort_reaches_the_template(prompt_of):
    assert prompt_of(ask(PLAIN), reasoning_effort="low").endswith("<assistant>low1")
    assert prompt_of(ask(PLAIN), reasoning_effort="none").endswith("none(no thinking)1")
    variables = {"enable_thinking": False}
    assert "(no" in prompt_of(ask(PLAIN), reasoning_effort="low", chat_template_kwargs=variables)


def test_continuing_a_message(chat):
    extra = {"continue_final_message": True}
    messages = [*ask(PLAIN), {"role": "assistant", "content": "<think>"}]
    assert chat(messages, extra_body=extra)[:2] == ("\nLet me see.", "It is four.")


def test_special_tokens_and_stop_strings(chat):
    assert chat(ask(PLAIN), extra_body={"skip_special_tokens": False})[1].startswith("Hello<|aside")
    keep = {"include_stop_str_in_output": True}
    assert chat(ask(PLAIN), stop="re, Z", extra_body=keep)[1] == "Hello there, Z"


def test_streamed_token_ids_and_running_usage(openai_client, post):
    whole = post("/v1/chat/completions", messages=ask(CALLS), tools=TOOLS, return_token_ids=True)
    *chunks, last = openai_client.chat.completions.create(
        model="m",
        messages=ask(CALLS),
        tools=TOOLS,
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        extra_body={"return_token_ids": True},
    )
    assert chunks[0].prompt_token_ids == whole["prompt_token_ids"]
    ids = []
    for chunk in chunks:
        ids += chunk.choices[0].token_ids
        assert chunk.usage.completion_tokens == len(ids)
    assert ids == whole["choices"][0]["token_ids"]
    assert last.usage.completion_tokens == len(ids) == 13


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_list_of_prompts(openai_client, post, as_ids):
    prompts = [f"a{PLAIN}", ENDLESS]
    if as_ids:
        prompts = [post("/tokenize", prompt=prompt)["tokens"] for prompt in prompts]
    options = {"model": "m", "prompt": prompts, "max_tokens": 6, "echo": True}
    expected = [("a1Hello there, Zürich", "stop"), ("5" + " on and" * 3, "length")]
    whole = openai_client.completions.create(**options)
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 11)
    streamed = [("", None), ("", None)]
    for chunk in openai_client.completions.create(**options, stream=True):
        (choice,) = chunk.choices
        streamed[choice.index] = (streamed[choice.index][0] + choice.text, choice.finish_reason)
    assert streamed == expected


def test_truncating_the_prompt(post):
    def kept(limit, **fields):
        fields |= {"truncate_prompt_tokens": limit, "return_token_ids": True}
        reply = post("/v1/completions", prompt="x" * 200_000 + "abc", **fields)
        return reply["choices"][0]["prompt_token_ids"]

    assert post("/detokenize", tokens=kept(4)) == {"prompt": "xabc"}
    assert len(kept(-1, max_tokens=4000)) == 96


def test_tokenize_counts_what_chat_would_send(post):
    tokens = post("/tokenize", messages=ask(PLAIN), tools=TOOLS)
    usage = post("/v1/chat/completions", messages=ask(PLAIN), tools=TOOLS)["usage"]
    assert (tokens["count"], tokens["max_model_len"]) == (usage["prompt_tokens"], 4096)
    assert post("/tokenize", prompt="a b", return_token_strs=True)["token_strs"] == ["a", "Ġ", "b"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
        ("/v1/completions", {"prompt": "a", "tools": TOOLS}, "tools"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (None, {"tool_choice": TOOLS[0]}, "tool_choice"),
        (None, {"tools": TOOLS * 2}, "tools[2].function.name"),
        (None, {"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        (
            None,
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]},
            "tools",
        ),
        (None, {"tools": [7]}, "tools[0]"),
        (None, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (None, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (
            None,
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
    ],
)
def test_refusals_name_the_field(scripted_server, path, fields, param):
    if path is None:
        path, fields = "/v1/chat/completions", {"messages": ask(PLAIN)} | fields
    status, _, body = scripted_server.fetch(path, fields)
    assert (status, json.loads(body)["error"]["param"]) == (400, param)


def test_leaving_a_stream_cancels_every_prompt(scripted_server, openai_client):
    before = scripted_server.metrics()["cancelled"]
    options = {"model": "m", "prompt": [ENDLESS] * 3, "max_tokens": 4000, "stream": True}
    with openai_client.completions.create(**options) as stream:
        next(stream)
    wait_for(lambda: scripted_server.metrics()["cancelled"] == before + 3)
    assert scripted_server.metrics()["vllm:num_requests_running"] == 0


CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
BODIES = {
    "chat/completions": {"messages": ask(PLAIN)},
    "responses": {"input": ask(PLAIN)},
    "messages": {"messages": ask(PLAIN), "max_tokens": 9},
}


@pytest.mark.parametrize(
    ("route", "tool", "advice"),
    [
        ("chat/completions", {"function": {"name": "f", "input_schema": CITY}}, "key parameters"),
        ("chat/completions", {"type": "funtion", "function": {"name": "f"}}, '"function": {"name"'),
        ("chat/completions", {"name": "f", "input_schema": CITY}, '"function": {"name"'),
        ("responses", TOOLS[0], '"function", "name": ...'),
        ("responses", {"type": "Function", "name": "f"}, '"function", "name": ...'),
        ("responses", {"type": "function", "name": "f", "params": CITY}, "key parameters"),
        ("messages", TOOLS[0], '"input_schema"'),
    ],
)
def test_a_tool_in_the_wrong_shape_is_refused_and_not_skipped(scripted_server, route, tool, advice):
    status, _, text = scripted_server.fetch(f"/v1/{route}", BODIES[route] | {"tools": [tool]})
    assert status == 400 and advice in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("route", BODIES)
def test_stray_keys_of_tools_and_template_variables_are_reported(scripted_server, route):
    fields = {"name": "f", "descripton": "Does it."}
    shapes = {"responses": fields, "messages": fields | {"input_schema": CITY}}
    body = BODIES[route] | {
        "tools": [shapes.get(route, {"function": fields})],
        "chat_template_kwargs": {"enable_thinking": False, "enable_thinkng": False},
    }
    status, headers, _ = scripted_server.fetch(f"/v1/{route}", body)
    ignored = "tools[].descripton, chat_template_kwargs.enable_thinkng"
    assert (status, headers["X-Stoker-Ignored-Fields"]) == (200, ignored)


def test_a_schema_in_an_unusual_place_is_enforced_or_refused(chat):
    schema = {"const": {"a": 1}}
    beside = {"type": "json_object", "schema": schema}
    _, text, _, _ = chat(ask(PLAIN), response_format=beside, temperature=0)
    assert json.loads(text) == {"a": 1}
    with pytest.raises(openai.BadRequestError, match="has the key 'const', and no schema"):
        chat(ask(PLAIN), response_format={"type": "json_schema", "json_schema": schema})
