"""Finds a model's chat templates and renders them, in a sandbox, as transformers does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stoker.checkpoint.files import read_optional_json, read_text
from stoker.core.errors import ConfigError, ModelError, RequestError

_PROBE = "STOKER0PROBE"


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.names = _names_in(source)  # Of the variables that it mentions.
        self._special_tokens = special_tokens
        # Some vision models' templates would show a string as nothing at all.
        self._reads_only_parts = False
        self._reads_only_parts = not self._shows(_PROBE) and self._shows(_as_parts(_PROBE))

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self.render([{"role": "user", "content": content}])
        except RequestError:
            return False

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if self._reads_only_parts:
            messages = [{**each, "content": _as_parts(each["content"])} for each in messages]
        reserved = {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        variables = variables or {}
        if clashes := reserved.keys() & variables.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {min(clashes)}. Pass it as a field of its own.",
                "chat_template_kwargs",
            )
        try:
            context = {"documents": None, **self._special_tokens, **variables, **reserved}
            return _compile(self.source).render(context)
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(
                f"The model's chat template is not valid Jinja (line {error.lineno}: "
                f"{error.message}). Replace it with --chat-template FILE.",
                "messages",
            ) from None
        except Exception as error:  # A template is a program, and can fail like any other.
            raise RequestError(
                f"The chat template refused these messages: {error}", "messages"
            ) from None


def read_model_templates(folder: Path) -> dict[str, str]:
    """Template files override what the JSON files hold."""
    extras = sorted(folder.glob("additional_chat_templates/*.jinja"))
    sources = {path.stem: read_text(path) for path in extras}
    if (main := folder / "chat_template.jinja").exists():
        return sources | {"default": read_text(main)}
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        if stored := read_optional_json(path).get("chat_template"):
            return _named_templates(stored, path) | sources
    return sources


def read_custom_template(template: str | Path) -> str:
    """The source of a user's template, given as itself or as a file, and known to compile."""
    if isinstance(template, str) and _has_jinja(template):
        source, origin = template, "The chat template"
    else:
        source, origin = read_text(Path(template).expanduser()), f"The chat template {template}"
    if not _has_jinja(source):
        raise ConfigError(f"{origin} holds no Jinja, so it would ignore every message.")
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"{origin} is not valid Jinja (line {error.lineno}: {error.message})."
        ) from None
    return source


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _named_templates(stored: object, path: Path) -> dict[str, str]:
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if isinstance(stored, dict) and all(isinstance(source, str) for source in stored.values()):
        return stored
    raise ModelError(f"chat_template in {path} must be a string or a list of {{name, template}}.")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _names_in(source: str) -> frozenset[str]:
    try:
        tree = _environment().parse(source)
    except jinja2.TemplateSyntaxError:  # Rendering reports it.
        return frozenset()
    return frozenset(node.name for node in tree.find_all(jinja2.nodes.Name))


@cache
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


@cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
