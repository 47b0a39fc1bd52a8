"""What each tensor means, under the names that NVIDIA's templates and the guides have given it.

A tensor's role is its name in the stock ensemble, or in `tensorrt_llm` if only that has it.
"""

# A tensor that a preprocessing model declares and that only its hook can read.
HOOK_ROLE = "hook"

# Older templates pass these through their postprocessing, which renames each to OUT_*.
PASSED_THROUGH = (
    *("CUM_LOG_PROBS", "OUTPUT_LOG_PROBS", "CONTEXT_LOGITS", "GENERATION_LOGITS"),
    *("BATCH_INDEX", "SEQUENCE_INDEX"),
)

_SPELLINGS = {
    **{f"OUT_{name}": name.lower() for name in PASSED_THROUGH},
    "return_kv_cache_reuse_stats": "return_perf_metrics",
    "request_output_len": "max_tokens",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "streaming": "stream",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "QUERY": "text_input",
    "REQUEST_OUTPUT_LEN": "max_tokens",
    "BAD_WORDS_DICT": "bad_words",
    "STOP_WORDS_DICT": "stop_words",
    "EMBEDDING_BIAS_WORDS": "embedding_bias_words",
    "EMBEDDING_BIAS_WEIGHTS": "embedding_bias_weights",
    "END_ID": "end_id",
    "PAD_ID": "pad_id",
    "OUTPUT": "text_output",
    "sampling_param_n": "num_return_sequences",
    "sampling_param_stop": "stop_strings",
    "sampling_param_exclude_input_from_output": "exclude_input_in_output",
    "kv_cache_reused_block": "kv_cache_reused_blocks",
}

# The datatype and dims that the stock templates give each input that Stoker honours.
INPUTS: dict[str, tuple[str, list[int]]] = {
    "text_input": ("BYTES", [1]),
    "input_ids": ("INT32", [-1]),
    **dict.fromkeys(
        ("input_lengths", "max_tokens", "min_tokens", "end_id", "pad_id", "top_k"), ("INT32", [1])
    ),
    **dict.fromkeys(
        ("beam_width", "num_return_sequences", "best_of", "no_repeat_ngram_size"), ("INT32", [1])
    ),
    **dict.fromkeys(("temperature", "top_p", "min_p", "length_penalty"), ("FP32", [1])),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), ("FP32", [1])),
    "seed": ("UINT64", [1]),
    **dict.fromkeys(("stream", "stop", "exclude_input_in_output", "early_stopping"), ("BOOL", [1])),
    "ignore_eos": ("BOOL", [1]),
    **{
        f"return_{what}": ("BOOL", [1])
        for what in (
            *("log_probs", "context_logits", "generation_logits", "perf_metrics"),
            *("num_input_tokens", "num_output_tokens"),
            *("finish_reason", "stop_reason", "cumulative_logprob"),
        )
    },
    **dict.fromkeys(
        ("stop_words", "stop_strings", "bad_words", "embedding_bias_words"), ("BYTES", [-1])
    ),
    **dict.fromkeys(("embedding_bias", "embedding_bias_weights"), ("FP32", [-1])),
    **dict.fromkeys(("stop_words_list", "bad_words_list"), ("INT32", [2, -1])),
    **dict.fromkeys(("guided_decoding_guide", "guided_decoding_guide_type"), ("BYTES", [1])),
    "draft_input_ids": ("INT32", [-1]),
    "num_draft_tokens": ("INT32", [1]),
    "use_draft_logits": ("BOOL", [1]),
    "lora_task_id": ("UINT64", [1]),
    "lora_weights": ("FP16", [-1, -1]),
    "lora_config": ("INT32", [-1, 3]),
    "cache_salt": ("BYTES", [1]),
    "TOKENS_BATCH": ("INT32", [-1, -1]),
    "SEQUENCE_LENGTH": ("INT32", [-1]),
}

# Inputs that are refused, but that stock clients send with zeros, which ask for nothing.
NEUTRAL_AT_ZERO = frozenset(
    {
        "prompt_vocab_size",
        "beam_search_diversity_rate",
        "skip_cross_attn_blocks",
    }
)


def role_of(name: str) -> str:
    return _SPELLINGS.get(name) or name.removeprefix("sampling_param_")
