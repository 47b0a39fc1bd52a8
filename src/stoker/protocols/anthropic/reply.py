"""A message and its events."""

import contextlib

from stoker.protocols.anthropic.errors import error_body
from stoker.protocols.blocks import Block, BlockReply
from stoker.protocols.job import Json, count_acceptance, new_id
from stoker.protocols.toolbox import Toolbox
from stoker.text.answers.parser import AnswerParser
from stoker.text.answers.parts import decode_json
from stoker.text.history import UNPARSED_ARGUMENTS

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(
        self, model_name: str, max_tokens: int, parser: AnswerParser, toolbox: Toolbox
    ) -> None:
        super().__init__(parser, toolbox)
        self._max_tokens = max_tokens
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def error_events(self, message: str) -> bytes:
        return self._frame([error_body(503, message)])

    def _start(self) -> list[Json]:
        # How much of the prompt was cached is known only at the end, which corrects this.
        usage = {"input_tokens": len(self.generations[0].request.prompt_ids), "output_tokens": 0}
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | rest}]

    def _open(self, block: Block) -> list[Json]:
        empty = _content(block, is_done=False)
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def _fill(self, block: Block, piece: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return _delta(block, {"type": kind, key: piece})

    def _close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "thinking":
            return [stop]
        return [_delta(block, {"type": "signature_delta", "signature": block.id}), stop]

    def _end(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def _result(self) -> Json:
        content = [_content(block, is_done=True) for block in self._blocks]
        return self._head | {"content": content, **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        (generation,) = self.generations
        sequence = generation.stop_reason if isinstance(generation.stop_reason, str) else None
        if generation.finish_reason == "length":
            is_at_limit = len(generation.token_ids) >= self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif sequence is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._parser.num_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        (generation,) = self.generations
        return {
            "input_tokens": len(generation.request.prompt_ids) - generation.num_cached_tokens,
            "cache_read_input_tokens": generation.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(generation.token_ids),
            "output_tokens_details": {
                "thinking_tokens": self._num_thinking_tokens(),
                **count_acceptance(self.generations),
            },
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block, *, is_done: bool) -> Json:
    text = block.text if is_done else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "thinking":
        # Clients drop thinking that has no signature. Nothing checks it when it comes back.
        return {"type": "thinking", "thinking": text, "signature": block.id if is_done else ""}
    name = block.tool.name
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": name, "input": _input(text)}


def _input(arguments: str) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(value := decode_json(arguments or "{}"), dict):
            return value
    return {UNPARSED_ARGUMENTS: arguments}
