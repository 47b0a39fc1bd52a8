"""config.pbtxt, parsed with Triton's own schema. An unfilled `${placeholder}` means unset."""

import re
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.message import Message
from tritonclient.grpc.model_config_pb2 import ModelConfig

from stoker.checkpoint.files import read_text
from stoker.core.checks import quoted
from stoker.core.errors import ModelError
from stoker.protocols.job import Json
from stoker.protocols.triton.stock import MAX_BATCH_SIZE

# Comments and strings come first, so that nothing inside them is touched.
_PIECES = re.compile(
    r"""(?P<kept>\#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
    r"|(?P<field>\w+)\s*:\s*\$\{\w+\}[ \t]*[,;]?"
    r"|\$\{\w+\}[ \t]*,?"
    r"|[\u00a0\u2000-\u200b\u202f\u3000\ufeff]"  # Spaces that come with text from a web page.
)


def read_config(path: Path) -> Json:
    text = _PIECES.sub(_cleaned, read_text(path))
    try:
        config = text_format.Parse(text, ModelConfig())
    except (text_format.ParseError, RecursionError) as error:
        number = getattr(error, "GetLine", lambda: None)()
        problem = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:300]
        if number is None:
            raise ModelError(f"{path} is not a valid config: {problem}") from None
        line = text.split("\n")[number - 1].strip()
        hint = " Replace its curly quotes with straight ones." if "\u201c" in line else ""
        raise ModelError(f"{path}, line {number}, {quoted(line)}: {problem}{hint}") from None
    return _as_json(config)


def parse_config_json(text: str) -> Json:
    try:
        return _as_json(json_format.Parse(text, ModelConfig()))
    except (json_format.ParseError, RecursionError) as error:
        problem = str(error).partition("\n")[0][:300]
        raise ModelError(f"The parameter `config` is not a valid config: {problem!a}") from None


def format_config(config: Json) -> str:
    message = json_format.ParseDict(config, ModelConfig())
    return text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True)


def _cleaned(match: re.Match[str]) -> str:
    """Keeps every line where it was, for errors."""
    lines = "\n" * match[0].count("\n")
    if match["field"] == "max_batch_size":  # Unset, it would take the batch axis off each tensor.
        return f"max_batch_size: {MAX_BATCH_SIZE}{lines}"
    return match["kept"] or f" {lines}"


def _as_json(message: Message) -> Json:
    """As Triton writes it. Protobuf's own JSON would quote 64-bit integers."""
    fields: Json = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = {str(key): _value(field, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            fields[field.name] = [_value(field, item) for item in value]
        else:
            fields[field.name] = _value(field, value)
    return fields


def _value(field: Any, value: Any) -> Any:
    if isinstance(value, Message):
        return _as_json(value)
    if field.enum_type and (known := field.enum_type.values_by_number.get(value)):
        return known.name
    return value
