import json
import re

import pytest

from stoker import RequestError
from stoker.text.chat import ChatTemplates
from stoker.text.generation_config import read_sampling_defaults
from tests.support.folders import edit_json

PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
WITH_CALLS = (
    "{% for m in messages %}[{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | items | list }}{% endfor %}]"
    "{% endfor %}"
)
NOT_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
)
HOISTS = "{% for m in messages if m.role == 'system' %}[system:{{ m.content }}]{% endfor %}"
ALTERNATES = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('Alternate') }}{% endif %}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {}}}]


def render(source, messages, **options):
    return ChatTemplates({"default": source}, {}).render(messages, **options)


def said(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def with_calls(*ids, arguments="{}"):
    calls = [{"id": each, "function": {"name": "go", "arguments": arguments}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "R"} for each in ids]
    return [*said("user:U"), {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, "[system:A][system:B][user:C][assistant:D][system:E][user:F]"),
        (HOISTS + NOT_SYSTEM, "[system:A\n\nB][user:C][assistant:D][user:E\n\nF]"),
        (ALTERNATES + PLAIN, "[user:A\n\nB\n\nC][assistant:D][user:E\n\nF]"),
    ],
)
def test_system_messages_stay_where_they_stand(source, expected):
    messages = said("system:A", "developer:B", "user:C", "assistant:D", "system:E", "user:F")
    assert render(source, messages) == expected
    assert expected.startswith(render(source, messages[:3]))


def test_a_template_without_tools_is_told_of_them():
    prompt = render(PLAIN, with_calls("a", "b", arguments='{"to":"Zürich"}'), tools=TOOLS)
    system, history = prompt.split("[user:U]")
    assert json.dumps(TOOLS[0]["function"]) in system
    call = '<tool_call>\n{"name": "go", "arguments": {"to": "Zürich"}}\n</tool_call>'
    result = "<tool_response>\nR\n</tool_response>"
    assert history == f"[assistant:{call}\n{call}][user:{result}\n\n{result}]"


def test_deepseek_v3_is_told_of_tools_in_its_own_markup():
    prompt = render(PLAIN + "{# tool_calls <｜tool▁call▁begin｜> #}", with_calls("a"), tools=TOOLS)
    assert "go<｜tool▁sep｜>{}" in prompt.partition("[user:U]")[0]
    assert prompt.endswith("go<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>][tool:R]")


def test_llama_gets_one_call_a_turn():
    prompt = render(WITH_CALLS + "{# <|start_header_id|>ipython #}", with_calls("a", "b"))
    assert prompt == "[user:U][assistant:a[]][tool:Ra][assistant:b[]][tool:Rb]"


def test_mistral_gets_ids_of_nine_characters():
    prompt = render(WITH_CALLS + "{# [TOOL_CALLS] #}", with_calls("call_1"))
    assert re.fullmatch(r"\[user:U]\[assistant:(\w{9})\[]]\[tool:R\1]", prompt)


def test_cut_off_arguments_reach_a_template_that_needs_a_mapping():
    prompt = render(WITH_CALLS, with_calls("a", arguments='{"to'))
    assert """[('unparsed_arguments', '{"to')]""" in prompt


def test_continuing_the_final_message():
    source = PLAIN.replace("m.content", "m.content | trim")
    messages = said("user:]", "assistant:] so ")
    assert render(source, messages, continue_final_message=True) == "[user:]][assistant:] so "
    with pytest.raises(RequestError, match="both"):
        render(source, messages, continue_final_message=True, add_generation_prompt=True)
    with pytest.raises(RequestError, match="assistant"):
        render(source, messages[:1], continue_final_message=True)


def test_an_effort_becomes_the_nearest_that_the_template_takes():
    source = (
        "{% if reasoning_effort not in ['none', 'medium', 'xhigh'] %}{{ raise_exception('No') }}"
        "{% endif %}{{ enable_thinking }}"
    )
    dialect = ChatTemplates({"default": source}, {}).dialect(has_tools=False)
    found = [dialect.effort_variables(effort) for effort in ("none", "minimal", "high")]
    assert [tuple(each.values()) for each in found] == [
        (False, "none"),
        (True, "medium"),
        (True, "xhigh"),
    ]


def test_sampling_defaults(tmp_path, caplog):
    path = tmp_path / "generation_config.json"
    edit_json(path, temperature=0.6, top_k=20, top_p="high", max_length=5)
    assert read_sampling_defaults(tmp_path) == {"temperature": 0.6, "top_k": 20}
    assert "top_p must be" in caplog.text
    edit_json(path, do_sample=False)
    assert read_sampling_defaults(tmp_path)["temperature"] == 0
