"""Seeded damage to requests that are valid to begin with."""

import copy
import json
import random
from typing import Any

ODD_VALUES = [
    *(None, True, 0, -1, 2, 0.5, 2**31, 2**63, 2**64, -(2**70), 1e308, "", " ", "\0", "\ud800"),
    *("<b>", "x" * 2000, [], [[]], [None], [-1], [2**40], ["a", 1], {}, {"type": "x"}, {"": {}}),
]
_FIELDS = (
    "n best_of logprobs top_logprobs echo stop seed top_k top_p min_tokens logit_bias bad_words "
    "tools tool_choice response_format guided_regex guided_choice guided_json stream_options "
    "priority cache_salt deadline_seconds return_perf_metrics truncate_prompt_tokens thinking "
    "chat_template_kwargs use_beam_search system instructions lora_task_id lora_weights end_id "
    "lora_config draft_input_ids beam_width stop_words embedding_bias_words parameters id"
)


def valid_requests(model: str, text: str) -> dict[str, dict[str, Any]]:
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    user = {"role": "user", "content": [{"type": "text", "text": text}]}
    result = {"role": "tool", "tool_call_id": "1", "content": text}
    head = {"model": model, "max_tokens": 2}

    def tensor(name: str, data: list[int]) -> dict[str, Any]:
        return {"name": name, "datatype": "INT32", "shape": [1, len(data)], "data": data}

    return {
        "/v1/completions": head | {"prompt": [text, text], "stop": ["x"]},
        "/v1/chat/completions": head
        | {"messages": [user, {"role": "assistant", "tool_calls": [call]}, result]}
        | {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
        "/v1/responses": {"model": model, "max_output_tokens": 2}
        | {"input": [{"role": "user", "content": [{"type": "input_text", "text": text}]}]},
        "/v1/messages": head
        | {"messages": [user], "tools": [{"name": "f", "input_schema": schema}]},
        "/tokenize": {"messages": [user]},
        "/detokenize": {"tokens": [1, 2]},
        "/v2/models/ensemble/generate": {"text_input": text, "max_tokens": 2},
        "/v2/models/tensorrt_llm/infer": {
            "inputs": [
                tensor("input_ids", [1, 2]),
                tensor("input_lengths", [2]),
                tensor("request_output_len", [2]),
            ],
            "outputs": [{"name": "output_ids", "parameters": {"binary_data": True}}],
        },
    }


def damage(body: dict[str, Any], draw: random.Random) -> bytes:
    body, kind = copy.deepcopy(body), draw.random()
    if kind < 0.35:
        body[draw.choice(_FIELDS.split())] = draw.choice(ODD_VALUES)
    elif kind < 0.85:
        parent, key = draw.choice(_places(body))
        parent[key] = draw.choice(ODD_VALUES)
    data = json.dumps(body).encode()
    if kind < 0.85:
        return data
    at = draw.randrange(len(data))
    middle = draw.choice([draw.randbytes(2), b"[" * 5000, b'{"a":' * 900 + b"1" + b"}" * 900])
    return data[:at] + middle + data[at:] * draw.randrange(2)


def _places(value: Any) -> list[tuple[Any, Any]]:
    keys = list(value) if isinstance(value, dict) else range(len(value))
    inner = (value[key] for key in keys if isinstance(value[key], dict | list))
    return [(value, key) for key in keys] + [place for each in inner for place in _places(each)]
