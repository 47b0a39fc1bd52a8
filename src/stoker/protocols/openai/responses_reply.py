"""A response object and its events."""

import itertools
import time

from stoker.protocols.blocks import Block, BlockReply
from stoker.protocols.job import Json, count_acceptance, new_id, sendable
from stoker.protocols.toolbox import Toolbox
from stoker.text.answers.parser import AnswerParser

# For each type of item: its id's prefix, its events' name, and the field that holds its text.
_ITEM_TYPES = {
    "message": ("msg_", "response.output_text", "text"),
    "reasoning": ("rs_", "response.reasoning_text", "text"),
    "function_call": ("fc_", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "response.custom_tool_call_input", "input"),
}


class ResponsesReply(BlockReply):
    def __init__(self, echoed: Json, parser: AnswerParser, toolbox: Toolbox) -> None:
        """`echoed` holds the request's settings, which a response repeats."""
        super().__init__(parser, toolbox)
        self._numbers = itertools.count()
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **echoed,
        }

    def error_events(self, message: str) -> bytes:
        error = {"code": "server_error", "message": sendable(message)}
        response = self._response | {"status": "failed", "error": error}
        return self._frame([{"type": "response.failed", "response": response}])

    def _frame(self, events: list[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._numbers)
        return super()._frame(events)

    def _start(self) -> list[Json]:
        names = ("response.created", "response.in_progress")
        return [{"type": name, "response": self._response} for name in names]

    def _open(self, block: Block) -> list[Json]:
        item = _item(block, is_done=False)
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            events.append(_about(block, "response.content_part.added", part=_part(block, "")))
        return events

    def _fill(self, block: Block, piece: str) -> Json:
        _, name, _ = _ITEM_TYPES[_type_of(block)]
        return _about(block, f"{name}.delta", delta=piece, **_logprobs(block))

    def _close(self, block: Block) -> list[Json]:
        _, name, key = _ITEM_TYPES[_type_of(block)]
        text = block.text
        events = [_about(block, f"{name}.done", **{key: text}, **_logprobs(block))]
        if block.kind == "call":
            events[0]["name"] = block.tool.name
        else:
            events.append(_about(block, "response.content_part.done", part=_part(block, text)))
        item = _item(block, is_done=True)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        return [*events, done]

    def _end(self) -> list[Json]:
        response = self._result()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _result(self) -> Json:
        (generation,) = self.generations
        num_input, num_output = len(generation.request.prompt_ids), len(generation.token_ids)
        cached = {"cached_tokens": generation.num_cached_tokens, "cache_write_tokens": 0}
        outcome: Json = {"status": "completed", "completed_at": int(time.time())}
        if generation.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            outcome = {"status": "incomplete", "incomplete_details": details}
        return self._response | {
            **outcome,
            "output": [_item(block, is_done=True) for block in self._blocks],
            "usage": {
                "input_tokens": num_input,
                "input_tokens_details": cached,
                "output_tokens": num_output,
                "output_tokens_details": {
                    "reasoning_tokens": self._num_thinking_tokens(),
                    **count_acceptance(self.generations),
                },
                "total_tokens": num_input + num_output,
            },
        }


def _type_of(block: Block) -> str:
    if block.kind == "call":
        return "custom_tool_call" if block.tool.takes_free_text else "function_call"
    return "message" if block.kind == "text" else "reasoning"


def _item_id(block: Block) -> str:
    return _ITEM_TYPES[_type_of(block)][0] + block.id


def _item(block: Block, *, is_done: bool) -> Json:
    kind = _type_of(block)
    status = ("incomplete" if block.is_cut_off else "completed") if is_done else "in_progress"
    item: Json = {"id": _item_id(block), "type": kind, "status": status}
    if block.kind == "call":
        item |= {"call_id": f"call_{block.id}", "name": block.tool.name}
        item[_ITEM_TYPES[kind][2]] = block.text if is_done else ""
        return item | {"namespace": block.tool.namespace} if block.tool.namespace else item
    item["content"] = [_part(block, block.text)] if is_done else []
    return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}


def _part(block: Block, text: str) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _about(block: Block, event_type: str, **fields: object) -> Json:
    event = {"type": event_type, "item_id": _item_id(block), "output_index": block.index, **fields}
    return event if block.kind == "call" else event | {"content_index": 0}
