"""From a row to the request that the server would have run, and from its reply to a result."""

import logging
from dataclasses import dataclass, field
from typing import Any

from stoker.core.checks import Checks, quoted
from stoker.core.errors import RequestError
from stoker.protocols.anthropic.messages import MessagesBody
from stoker.protocols.body import GenerationBody
from stoker.protocols.fields import read_body
from stoker.protocols.job import Job, Json, ServedModel, new_id
from stoker.protocols.openai.chat import ChatBody
from stoker.protocols.openai.completions import CompletionBody
from stoker.protocols.openai.errors import error_body
from stoker.protocols.openai.responses import ResponsesBody
from stoker.protocols.unused_fields import UnusedFields
from stoker.tools.batch.rows import Row

logger = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 1024

_BODIES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_LIMIT_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_SAMPLING_NAMES = ("temperature", "top_p", "top_k", "min_p")
_NUMBER_COLUMNS = {
    "max_tokens": int,
    "seed": int,
    "top_k": int,
    "temperature": float,
    "top_p": float,
}
# A plain row's other keys are the user's own data. These few are too common there to be options.
_DATA_KEYS = ("model", "n", "stream", "priority", "metadata", "conversation", "documents", "audio")

_check = Checks(RequestError)


@dataclass(frozen=True, kw_only=True)
class RowDefaults:
    """What the command's flags give to rows that do not say."""

    options: Json = field(default_factory=dict)
    system: str | None = None
    raw: bool = False


class RowTranslator:
    def __init__(self, model: ServedModel, defaults: RowDefaults) -> None:
        self._model = model
        self._defaults = defaults
        self._unused_fields = UnusedFields()
        self._other_model: str | None = None

    def prepare(self, row: Row) -> Job:
        """Raises `RequestError` for a bad row."""
        if message := row.error_with_advice:
            raise RequestError(message)
        is_request = _is_request(row)
        kind, fields = self._request_fields(row) if is_request else self._plain_fields(row)
        body, unused = read_body(fields, kind)
        if body.stream:
            raise RequestError("A batch cannot stream. Leave stream out.", "stream")
        if body.model not in (None, self._model.name) and self._other_model is None:
            self._other_model = body.model
            logger.info("Rows ask for %s, and %s runs them.", quoted(body.model), self._model.name)
        if not is_request:
            unused.clear()
        job = body.prepare(self._model, unused)
        self._unused_fields.report(unused)
        return job

    def _request_fields(self, row: Row) -> tuple[type[GenerationBody], Json]:
        _check.choice("method", str(row.fields.get("method") or "POST").upper(), ("POST",))
        if not isinstance(body := row.fields["body"], dict):
            raise _check.refuse("body", "an object", body)
        url = row.fields.get("url") or f"/v1/{'chat/' * ('messages' in body)}completions"
        kind = _BODIES[_check.choice("url", url, list(_BODIES))]
        options = dict(self._defaults.options)
        fields = {name: value for name, value in body.items() if value is not None}
        if (limit := options.pop("max_tokens", None)) and not fields.keys() & _LIMIT_NAMES:
            options["max_output_tokens" if kind is ResponsesBody else "max_tokens"] = limit
        return kind, options | fields

    def _plain_fields(self, row: Row) -> tuple[type[GenerationBody], Json]:
        assert row.prompt_key is not None
        prompt = row.fields[row.prompt_key]
        given = _typed_options(row) if row.is_typed else _column_options(row)
        system = given.pop("system", self._defaults.system)
        fields = {"max_tokens": DEFAULT_MAX_TOKENS} | self._defaults.options | given
        if not fields.keys() & _SAMPLING_NAMES:
            fields["temperature"] = 0
        if row.prompt_key != "messages":
            if isinstance(prompt, str) and not prompt.strip():
                raise RequestError("The prompt is empty.", "prompt")
            is_ids = isinstance(prompt, list) and all(type(each) is int for each in prompt)
            if not isinstance(prompt, str | list):
                raise _check.refuse("prompt", "text, messages or token ids", prompt)
            is_chat = self._model.text.templates.has_default and not self._defaults.raw
            if is_ids or (isinstance(prompt, str) and not is_chat and system is None):
                return CompletionBody, fields | {"prompt": prompt}
            if isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
        if system is not None and isinstance(prompt, list):
            prompt = [{"role": "system", "content": system}, *prompt]
        return ChatBody, fields | {"messages": prompt}


def success(row: Row, reply: Json) -> Json:
    if _is_request(row):
        return _request_result(row, 200, reply, None)
    choice, *others = reply["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    extras = {key: message[key] for key in ("reasoning", "tool_calls") if key in message}
    extras |= {"token_ids": choice["token_ids"]} if "token_ids" in choice else {}
    extras |= {"logprobs": choice["logprobs"]} if choice["logprobs"] else {}
    extras |= {"choices": reply["choices"]} if others else {}
    return {
        "line": row.line,
        "input": row.fields,
        "text": message["content"] or "",
        **extras,
        "finish_reason": choice["finish_reason"],
        "usage": reply["usage"],
        "error": None,
    }


def failure(row: Row, error: RequestError) -> Json:
    body = error_body(400, str(error), error)
    details = body["error"]
    summary = {
        "code": details["code"] or "invalid_request",
        "message": details["message"],
        "param": details["param"],
    }
    if _is_request(row):
        return _request_result(row, 400, body, summary)
    return {"line": row.line, "input": row.fields, "text": None, "error": summary}


def _is_request(row: Row) -> bool:
    """Whether it is in OpenAI's batch format."""
    return row.prompt_key is None and row.error is None


def _request_result(row: Row, status: int, body: Json, error: Json | None) -> Json:
    return {
        "line": row.line,
        "id": new_id("batch_req_"),
        "custom_id": row.fields.get("custom_id"),
        "response": {"status_code": status, "request_id": new_id("req_"), "body": body},
        "error": error,
    }


def _typed_options(row: Row) -> Json:
    options = {
        name: value
        for name, value in row.fields.items()
        if value not in (None, "") and name != row.prompt_key and name not in _DATA_KEYS
    }
    for name in options.keys() & _NUMBER_COLUMNS.keys():  # Exports write 5 as 5.0 or "5".
        options[name] = _number(name, str(options[name]), _NUMBER_COLUMNS[name])
    return options


def _column_options(row: Row) -> Json:
    options: dict[str, Any] = {}
    for column, cell in row.fields.items():
        name = column.casefold().replace(" ", "_").replace("-", "_")
        if not cell or column == row.prompt_key:
            continue
        if name == "system":
            options[name] = cell
        elif kind := _NUMBER_COLUMNS.get(name):
            options[name] = _number(name, cell, kind)
    return options


def _number(name: str, cell: str, kind: type) -> Any:
    """No such fraction reaches 1,000, so a comma there is a decimal one. 1.000 could be either."""
    whole, _, fraction = cell.replace(",", ".").partition(".")
    text = whole if kind is int and fraction in ("0", "00") else cell
    try:
        return int(text) if kind is int else float(text.replace(",", "."))
    except ValueError:
        expected = "a whole number in plain digits" if kind is int else "a number"
        raise _check.refuse(name, expected, cell) from None
