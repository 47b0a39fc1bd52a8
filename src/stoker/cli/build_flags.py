"""The flags of trtllm-build, and of guides to it, that choose nothing in an engine of Stoker's."""

from stoker.cli.foreign_flags import OFF, SWITCH, WHOLE_CONTEXT, Flags

_PLUGIN = (
    *("auto", "float16", "bfloat16", "float32", "int32", "fp8", "nvfp4"),
    *("fp16", "bf16", "fp4", "int8", "int4_weight_only", *SWITCH),
)
_DRAFT_MODES = (
    *("draft_tokens_external", "lookahead_decoding", "medusa", "explicit_draft_tokens", "eagle"),
    *("draft_target", "lookahead", "none"),
)

FOREIGN_FLAGS = (
    WHOLE_CONTEXT,
    Flags(
        "context_fmha use_paged_context_fmha use_fp8_context_fmha remove_input_padding "
        "use_fused_mlp norm_quant_fusion paged_kv_cache use_inflight_batching multi_block_mode "
        "enable_xqa multiple_profiles strongly_typed",
        "always on, wherever it applies",
        SWITCH,
    ),
    Flags("kv_cache_type", "the KV cache is always paged", ("paged", "continuous", "disabled")),
    Flags(
        "gemm_plugin gpt_attention_plugin moe_plugin nccl_plugin lora_plugin lookup_plugin "
        "gemm_swiglu_plugin low_latency_gemm_plugin",
        "kernels follow from the weights' format, as `stoker inspect` shows",
        _PLUGIN,
    ),
    Flags("reduce_fusion user_buffer", "ranks fuse what they can when they start", SWITCH),
    Flags("opt_num_tokens", "kernels are chosen for every size of step"),
    Flags("max_beam_width", "each request chooses its own width"),
    Flags(
        "gather_context_logits gather_generation_logits gather_all_token_logits logits_dtype",
        "any request can ask for logits, which are float32",
    ),
    Flags("enable_kv_cache_reuse", "on unless `stoker serve` is given --disable-block-reuse"),
    Flags("kv_cache_free_gpu_mem_fraction", "give `stoker serve` --free-gpu-memory-fraction"),
    Flags("speculative_decoding_mode", "`stoker serve` chooses how to speculate", _DRAFT_MODES),
    Flags("max_draft_len medusa_num_heads", "`stoker serve` chooses how far to draft"),
    Flags(
        "lora_ckpt_source lora_target_modules max_lora_rank",
        "`stoker serve` sets the limits of adapters",
    ),
    Flags("workers", "a build uses every core"),
    Flags("input_timing_cache output_timing_cache", "tactics are kept in the engine"),
    Flags("profiling_verbosity", "kernels always keep their names"),
    Flags("strip_plan", "weights are always in files of their own", SWITCH),
    Flags("weight_sparsity", "sparse weights run as dense ones", SWITCH),
    Flags("lora_dir", "adapters are given to `stoker serve`, not built in", harmless=()),
    Flags("streamingllm", "--sink-token-length is given to `stoker serve`", harmless=OFF),
    Flags("weight_streaming", "weights must fit the GPU's memory", harmless=OFF),
)
