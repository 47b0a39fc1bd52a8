"""OpenAI's tools. Chat nests each under its type, and Responses writes the same fields flat."""

from typing import Any

from msgspec import Struct

from stoker.protocols.fields import read_item, type_of
from stoker.protocols.job import Json
from stoker.protocols.toolbox import Tool, Toolbox, full_name, wrong_shape


class _Function(Struct):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Grammar(Struct):
    definition: str = ""


class _TextFormat(_Grammar):
    grammar: _Grammar | None = None


class _Custom(Struct):
    name: str
    description: str = ""
    format: _TextFormat | None = None


class _Namespace(Struct):
    name: str
    tools: list[Any]


class _Allowed(Struct):
    mode: str
    tools: list[Any]


class _Named(Struct):
    name: str = ""
    namespace: str | None = None


def read_toolbox(
    tools: list[Any], choice: str | Json, unused: list[str], *, is_parallel: bool, is_nested: bool
) -> Toolbox:
    toolbox = Toolbox(unused)
    toolbox.allows_parallel_calls = is_parallel
    _add_tools(toolbox, tools, "tools", None, is_nested)
    if isinstance(choice, str):
        toolbox.choose(choice)
        return toolbox
    kind, fields, where = _unwrap(choice, "tool_choice", is_nested)
    if kind != "allowed_tools":
        named = read_item(fields, _Named, where)
        toolbox.force(full_name(named.name or kind, named.namespace))
        return toolbox
    allowed = read_item(fields, _Allowed, where)
    names = set()
    for index, entry in enumerate(allowed.tools):
        kind, fields, entry_where = _unwrap(entry, f"{where}.tools[{index}]", is_nested)
        named = read_item(fields, _Named, entry_where)
        names.add(name := full_name(named.name, named.namespace))
        if kind in ("function", "custom"):
            toolbox.check_offered(name)
    toolbox.choose(allowed.mode, names)
    return toolbox


def _add_tools(
    toolbox: Toolbox, tools: list[Any], name: str, namespace: str | None, is_nested: bool
) -> None:
    for index, entry in enumerate(tools):
        kind, fields, where = _unwrap(entry, f"{name}[{index}]", is_nested)
        if kind == "function":
            function = toolbox.read(fields, _Function, where)
            about = (function.name, function.description, function.parameters, namespace)
            toolbox.add(Tool(*about, is_strict=function.strict), where)
        elif kind == "custom":
            custom = toolbox.read(fields, _Custom, where)
            grammar = (custom.format.grammar or custom.format).definition if custom.format else ""
            toolbox.add_free_text(custom.name, custom.description, grammar, where, namespace)
        elif kind == "namespace" and namespace is None:
            group = read_item(fields, _Namespace, where)
            _add_tools(toolbox, group.tools, f"{where}.tools", group.name, is_nested)
        else:
            toolbox.skip_hosted(entry, where, _shape("function", is_nested))


def _unwrap(entry: Any, where: str, is_nested: bool) -> tuple[str, Any, str]:
    """Its type, its fields, and where errors should say that they are."""
    kind = type_of(entry, where, "function")
    if kind not in ("function", "custom", "allowed_tools"):
        return kind, entry, where
    wanted, other = (kind, "name") if is_nested else ("name", kind)
    if other in entry and wanted not in entry:
        raise wrong_shape(where, _shape(kind, is_nested))
    return (kind, entry.get(kind), f"{where}.{kind}") if is_nested else (kind, entry, where)


def _shape(kind: str, is_nested: bool) -> str:
    fields = f'"{kind}": {{"name": ...}}' if is_nested else '"name": ...'
    return f'{{"type": "{kind}", {fields}}}'
