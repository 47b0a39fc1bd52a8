"""The five models of TensorRT-LLM's stock repository, as configs in Triton's JSON form."""

from stoker.protocols.job import Json
from stoker.protocols.triton.roles import INPUTS, role_of

MAX_BATCH_SIZE = 2048

_TIMES = [
    f"{event}_time_ns" for event in ("arrival", "first_scheduled", "first_token", "last_token")
]
_COUNTS = (
    *("batch_index", "sequence_index", "num_input_tokens", "num_output_tokens"),
    *("kv_cache_alloc_new_blocks", "kv_cache_reused_blocks", "kv_cache_alloc_total_blocks"),
    *("total_accepted_draft_tokens", "total_draft_tokens"),
)
_SHARED_OUTPUTS = {
    "cum_log_probs": ("FP32", [-1]),
    "output_log_probs": ("FP32", [-1, -1]),
    "context_logits": ("FP32", [-1, -1]),
    "generation_logits": ("FP32", [-1, -1, -1]),
    **dict.fromkeys(_COUNTS, ("INT32", [1])),
    **dict.fromkeys(_TIMES, ("INT64", [1])),
    "acceptance_rate": ("FP32", [1]),
}
_PREPROCESSING_OUTPUTS = {
    "INPUT_ID": ("INT32", [-1]),
    "REQUEST_INPUT_LEN": ("INT32", [1]),
    "REQUEST_OUTPUT_LEN": ("INT32", [-1]),
    "BAD_WORDS_IDS": ("INT32", [2, -1]),
    "STOP_WORDS_IDS": ("INT32", [2, -1]),
    "EMBEDDING_BIAS": ("FP32", [-1]),
    "OUT_END_ID": ("INT32", [1]),
    "OUT_PAD_ID": ("INT32", [1]),
}
# Which input of `tensorrt_llm` each of those feeds.
_FED = (
    *("input_ids", "input_lengths", "request_output_len", "bad_words_list", "stop_words_list"),
    *("embedding_bias", "end_id", "pad_id"),
)
_WORDS = ("BAD_WORDS_DICT", "STOP_WORDS_DICT", "EMBEDDING_BIAS_WORDS", "EMBEDDING_BIAS_WEIGHTS")
_PREPROCESSING_INPUTS = ("QUERY", "REQUEST_OUTPUT_LEN", *_WORDS, "END_ID", "PAD_ID")
# The inputs of `tensorrt_llm` that the ensemble passes on. Both templates' spellings are declared,
# since perf_analyzer sends only what a config names.
_RENAMED = ("runtime_top_k", "runtime_top_p", "len_penalty", "streaming")
_PASSED_ON = (
    *("temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("min_tokens", "min_length", "seed", "random_seed", "no_repeat_ngram_size"),
    *("beam_width", "num_return_sequences", "early_stopping", "exclude_input_in_output", "stop"),
    *("return_log_probs", "return_context_logits", "return_generation_logits"),
    *("return_perf_metrics", "return_num_input_tokens", "return_num_output_tokens"),
    *("guided_decoding_guide", "guided_decoding_guide_type"),
    *("lora_task_id", "lora_weights", "lora_config", "draft_input_ids", "cache_salt"),
)


def stock_configs(*, is_decoupled: bool = True) -> dict[str, Json]:
    """Steps come before the models that use them."""
    policy = {"model_transaction_policy": {"decoupled": is_decoupled}}
    text_inputs = [*map(role_of, (*_PREPROCESSING_INPUTS, *_RENAMED)), *_PASSED_ON]
    text_outputs = {"text_output": ("BYTES", [-1])} | _SHARED_OUTPUTS
    text_model = _tensors(text_inputs, 2, text_outputs)
    bls_model = _tensors([*text_inputs, "num_draft_tokens", "use_draft_logits"], 2, text_outputs)
    id_outputs = {"output_ids": ("INT32", [-1, -1]), "sequence_length": ("INT32", [-1])}
    id_model = _tensors([*_FED, *_RENAMED, *_PASSED_ON], 3, id_outputs | _SHARED_OUTPUTS)
    python = {"backend": "python"}
    configs: dict[str, Json] = {
        "preprocessing": python | _tensors(list(_PREPROCESSING_INPUTS), 2, _PREPROCESSING_OUTPUTS),
        "postprocessing": python
        | _tensors(["TOKENS_BATCH", "SEQUENCE_LENGTH"], 2, {"OUTPUT": ("BYTES", [-1])}),
        "tensorrt_llm": {"backend": "tensorrtllm"} | policy | id_model,
        "ensemble": {"platform": "ensemble", "ensemble_scheduling": _scheduling()} | text_model,
        "tensorrt_llm_bls": python | policy | bls_model,
    }
    common = {
        "platform": "",
        "backend": "",
        "max_batch_size": MAX_BATCH_SIZE,
        "version_policy": {"latest": {"num_versions": 1}},
    }
    return {name: {"name": name} | common | config for name, config in configs.items()}


def _tensors(
    inputs: list[str], num_required: int, outputs: dict[str, tuple[str, list[int]]]
) -> Json:
    return {
        "input": [
            _tensor(name, *INPUTS[role_of(name)]) | {"optional": index >= num_required}
            for index, name in enumerate(inputs)
        ],
        "output": [_tensor(name, *kind) for name, kind in outputs.items()],
    }


def _tensor(name: str, datatype: str, dims: list[int]) -> Json:
    return {"name": name, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": dims}


def _scheduling() -> Json:
    inner = {name: f"_{name}" for name in _PREPROCESSING_OUTPUTS}
    engine_inputs = dict(zip(_FED, inner.values(), strict=True))
    engine_inputs |= {name: role_of(name) for name in _RENAMED} | {x: x for x in _PASSED_ON}
    engine_outputs = {"output_ids": "_TOKENS_BATCH", "sequence_length": "_SEQUENCE_LENGTH"}
    steps = (
        ("preprocessing", {name: role_of(name) for name in _PREPROCESSING_INPUTS}, inner),
        ("tensorrt_llm", engine_inputs, engine_outputs | {x: x for x in _SHARED_OUTPUTS}),
        ("postprocessing", {x[1:]: x for x in engine_outputs.values()}, {"OUTPUT": "text_output"}),
    )
    return {
        "step": [
            {"model_name": name, "model_version": -1, "input_map": inputs, "output_map": outputs}
            for name, inputs, outputs in steps
        ]
    }
