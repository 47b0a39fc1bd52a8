import re

import pytest
from transformers import AutoTokenizer

from stoker import ConfigError, RequestError
from stoker.text.chat import ChatTemplates
from stoker.text.chat_template import read_custom_template, read_model_templates
from stoker.text.model_text import ModelText, TextSource
from tests.support.folders import edit_json

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "go", "description": "<Zürich>"}}]
DEMANDING = """\
{{ bos_token }}{{ documents is none }}{{ mood }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ tools | tojson(indent=2) }} {{ strftime_now('%Y') | length }}
{% if add_generation_prompt %}go{% endif %}
"""


def render_folder(folder, **options):
    return ChatTemplates(read_model_templates(folder), {}).render(HI, **options)


def render(source, messages, **options):
    return ChatTemplates({"default": source}, {}).render(messages, **options)


@pytest.mark.parametrize("template", [None, DEMANDING])
@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_prompts_equal_transformers(smollm, template, add_generation_prompt):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " {{ 1 + 1 }} <b>北京</b>\r\n"},
        {"role": "assistant", "content": "Yes."},
    ]
    options = {"tools": template and TOOLS, "add_generation_prompt": add_generation_prompt}
    theirs = AutoTokenizer.from_pretrained(smollm)
    expected = theirs.apply_chat_template(
        messages, chat_template=template, tokenize=False, mood="calm", **options
    )
    ours = ModelText(TextSource.resolve(str(smollm), chat_template=template))
    prompt, ids = ours.encode_chat(messages, variables={"mood": "calm"}, **options)
    assert prompt == expected
    assert ids == theirs.encode(expected, add_special_tokens=False)


def test_template_files_override_the_config(tmp_path):
    edit_json(tmp_path / "tokenizer_config.json", chat_template="C:{{ messages[0].content }}")
    assert render_folder(tmp_path) == "C:Hi"
    (tmp_path / "chat_template.jinja").write_text("A:{{ messages[-1].content }}")
    assert render_folder(tmp_path) == render_folder(tmp_path, tools=TOOLS) == "A:Hi"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("T:{{ tools | length }}")
    assert (render_folder(tmp_path), render_folder(tmp_path, tools=TOOLS)) == ("A:Hi", "T:1")


@pytest.mark.parametrize("names", [("default", "tool_use"), ("tool_use", "rag", "default")])
def test_named_templates_in_any_order(tmp_path, names):
    listed = [{"name": name, "template": name} for name in names]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=listed)
    assert render_folder(tmp_path) == render_folder(tmp_path, tools=[]) == "default"
    assert render_folder(tmp_path, tools=TOOLS) == "tool_use"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "chat.jinja"
    path.write_bytes("é\r\n{{ messages[0].content }}\r\n".encode(encoding))
    assert render(read_custom_template(path), HI) == "é\nHi"


@pytest.mark.parametrize(("source", "cause"), [("", "no Jinja"), ("a\n{% if %}", "line 2")])
def test_a_bad_template_file_is_refused_at_once(tmp_path, source, cause):
    (tmp_path / "chat.jinja").write_text(source)
    with pytest.raises(ConfigError, match=cause):
        read_custom_template(tmp_path / "chat.jinja")


def test_tool_arguments_reach_the_template_as_a_mapping():
    def history(arguments):
        call = {"function": {"name": "go", "arguments": arguments}}
        return [{"role": "assistant", "content": None, "tool_calls": [call]}]

    source = "{{ messages[0].content }}{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(source, history('{"to":"Zürich","a":"<1"}')) == '{"to": "Zürich", "a": "<1"}'
    assert render(source, history('{"to')) == '"{\\"to"'


def test_content_parts_and_the_developer_role():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}]
    source = "{{ messages[0].role }}:{{ messages[0].content }}"
    assert render(source, messages) == "system:a\nb"
    assert render(source + "{# 'developer' #}", messages) == "developer:a\nb"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one message"),
        (["Hi"], "messages[0] must be an object"),
        ([{"role": "wizard", "content": "Hi"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "'image_url'"),
        ([{"role": "user", "content": [{"type": "text", "text": 1}]}], "content[0]"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        render("{{ messages }}", messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_is_a_request_error(source, cause):
    with pytest.raises(RequestError, match=cause):
        render(source, HI)
