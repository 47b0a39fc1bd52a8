"""The flags that every command which starts an engine shares. Spellings follow trtllm-serve.

A command takes them by declaring a first parameter `config: EngineConfig`:

    @with_engine_flags
    def command(config: EngineConfig, other: Annotated[int, typer.Option()] = 0) -> None: ...

MODEL becomes its first argument. Declare flags with hyphens: the root command accepts underscores.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoker.cli.settings_file import with_file_fields
from stoker.core.config import (
    DTYPES,
    KV_CACHE_DTYPES,
    PARALLEL_SIZES,
    QUANTIZATIONS,
    CapacitySchedulerPolicy,
    EngineConfig,
    KvCacheConfig,
    SchedulerConfig,
)
from stoker.core.errors import ConfigError
from stoker.core.lora import LoraConfig
from stoker.core.speculative import MODES, SpeculativeConfig

if TYPE_CHECKING:
    from stoker.api.llm import LLM

NO_MODEL = "\0"  # Stands for a MODEL that was left out. No argument can hold it.

TokenizerFlag = Annotated[
    str | None, typer.Option(help="Take the tokenizer from this Hugging Face name or folder.")
]
ChatTemplateFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Jinja template to use for chat.")
]
RevisionFlag = Annotated[str | None, typer.Option(help="The Hub branch, tag or commit.")]
DeviceFlag = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
DtypeFlag = Annotated[str, typer.Option(help=f"One of {', '.join(DTYPES)}.")]
VerifyKeyFlag = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Refuse all but an engine that this public key verifies."),
]
TpSizeFlag = Annotated[
    int | None,
    typer.Option("--tp-size", "--tensor-parallel-size", help="Ranks that share each layer."),
]
PpSizeFlag = Annotated[
    int | None,
    typer.Option("--pp-size", "--pipeline-parallel-size", help="Stages, each with some layers."),
]
EpSizeFlag = Annotated[
    int | None,
    typer.Option(
        *("--ep-size", "--moe-ep-size", "--moe-expert-parallel-size"),
        help="Sets of experts among the ranks that share a layer.",
    ),
]
MoeTpSizeFlag = Annotated[
    int | None,
    typer.Option(
        "--moe-tp-size", "--moe-tensor-parallel-size", help="Ranks that share each expert."
    ),
]
AttentionDpFlag = Annotated[
    bool,
    typer.Option("--enable-attention-dp", help="Divide only experts, and sequences among ranks."),
]


def _flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


def _switch(text: str, name: str) -> Any:
    return _flag(text, f"--enable-{name}/--disable-{name}")


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def engine_config(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A Hugging Face name, a model's folder or an engine."),
    ],
    revision: RevisionFlag = None,
    device: DeviceFlag = "auto",
    dtype: DtypeFlag = "auto",
    quantization: Annotated[
        str | None, _flag(f"Quantize while loading: {', '.join(QUANTIZATIONS)}.")
    ] = None,
    load_format: Annotated[str, _flag("auto, or dummy for random weights.")] = "auto",
    max_batch_size: Annotated[int | None, _flag("Most sequences running at once.")] = None,
    max_num_tokens: Annotated[int | None, _flag("Most tokens computed in one step.")] = None,
    max_seq_len: Annotated[int | None, _flag("The context: prompt plus output.")] = None,
    kv_cache_dtype: Annotated[str, _flag(f"One of {', '.join(KV_CACHE_DTYPES)}.")] = "auto",
    free_gpu_memory_fraction: Annotated[
        float,
        _flag(
            "The KV cache's share of the GPU memory left after loading.",
            "--free-gpu-memory-fraction",
            "--kv-cache-free-gpu-memory-fraction",
        ),
    ] = KvCacheConfig.free_gpu_memory_fraction,
    kv_cache_max_tokens: Annotated[int | None, _flag("Most tokens in the KV cache.")] = None,
    kv_cache_host_memory_bytes: Annotated[
        int | None, _flag("Host memory that keeps pages which the KV cache evicts.")
    ] = None,
    tokens_per_block: Annotated[int | None, _flag("Tokens in a page of the KV cache.")] = None,
    max_attention_window_size: Annotated[
        list[int] | None, _flag("The most tokens that attention sees. Repeat it to vary by layer.")
    ] = None,
    sink_token_length: Annotated[
        int | None, _flag("First tokens that stay in that window.")
    ] = None,
    scheduler_policy: Annotated[
        str, _flag(f"{' or '.join(CapacitySchedulerPolicy)}.")
    ] = CapacitySchedulerPolicy.MAX_UTILIZATION.value,
    block_reuse: Annotated[bool, _switch("Reuse cached prefixes.", "block-reuse")] = True,
    chunked_prefill: Annotated[
        bool, _switch("Spread long prompts over steps.", "chunked-prefill")
    ] = True,
    cuda_graphs: Annotated[bool, _switch("Replay steps as CUDA graphs.", "cuda-graphs")] = True,
    overlap_scheduler: Annotated[
        bool, _switch("Plan the next step while one runs.", "overlap-scheduler")
    ] = True,
    speculative_decoding_mode: Annotated[
        str | None, _flag(f"Speculate by one of {', '.join(MODES)}. A draft model's kind is known.")
    ] = None,
    draft_model: Annotated[str | None, _flag("A Hugging Face name or folder that drafts.")] = None,
    max_draft_len: Annotated[int | None, _flag("Most tokens in a row to draft.")] = None,
    draft_tree_width: Annotated[int | None, _flag("Tokens to try at each place.")] = None,
    enable_lora: Annotated[bool, _flag("Keep room for LoRA adapters.", "--enable-lora")] = False,
    max_lora_rank: Annotated[int | None, _flag("The highest rank of an adapter.")] = None,
    max_loras: Annotated[int | None, _flag("Adapters of that rank that can run at once.")] = None,
    lora_target_modules: Annotated[
        str | None, _flag("The layers that adapters may change, such as q_proj,v_proj.")
    ] = None,
    verify_key: VerifyKeyFlag = None,
    trust_engine: Annotated[
        bool, _flag("Use an engine's compiled kernels without a signature.", "--trust-engine")
    ] = False,
    tp_size: TpSizeFlag = None,
    pp_size: PpSizeFlag = None,
    ep_size: EpSizeFlag = None,
    moe_tp_size: MoeTpSizeFlag = None,
    enable_attention_dp: AttentionDpFlag = False,
    world_size: Annotated[int | None, _flag("All ranks; alone, it is --tp-size.")] = None,
    gpu_device_ids: Annotated[str | None, _flag("The GPUs of a host's ranks, as in 2,3.")] = None,
    leader_address: Annotated[
        str | None, _flag("HOST:PORT, at which other hosts' ranks reach the first.")
    ] = None,
    rank_timeout_seconds: Annotated[
        float, _flag("A rank that is silent for so long ends them all.")
    ] = EngineConfig.rank_timeout_seconds,
    server_role: Annotated[
        str | None, _flag("context or generation: a server's part in disaggregated serving.")
    ] = None,
    kv_transfer_timeout_ms: Annotated[
        int, _flag("A prompt whose pages take longer to come is computed again.")
    ] = EngineConfig.kv_transfer_timeout_ms,
    allowed_media_domains: Annotated[
        list[str] | None, _flag("A HOST or HOST:PORT that images may be fetched from. Repeat it.")
    ] = None,
    allowed_local_media_path: Annotated[
        str | None, _flag("A folder whose images requests may name by file: URLs.")
    ] = None,
) -> EngineConfig:
    drafting = _given(
        mode=None if speculative_decoding_mode == "none" else speculative_decoding_mode,
        draft_model=draft_model,
        max_draft_len=max_draft_len or None,
        tree_width=draft_tree_width,
    )
    lora = _given(
        max_lora_rank=max_lora_rank,
        max_loras=max_loras,
        lora_target_modules=lora_target_modules and lora_target_modules.replace(",", " ").split(),
    )
    return EngineConfig(
        model=model,
        revision=revision,
        device=device,
        dtype=dtype,
        quantization=quantization,
        load_format=load_format,
        max_batch_size=max_batch_size,
        max_num_tokens=max_num_tokens,
        max_seq_len=max_seq_len,
        enable_chunked_prefill=chunked_prefill,
        enable_cuda_graphs=cuda_graphs,
        disable_overlap_scheduler=not overlap_scheduler,
        kv_cache_config=KvCacheConfig(
            enable_block_reuse=block_reuse,
            max_tokens=kv_cache_max_tokens,
            host_cache_size=kv_cache_host_memory_bytes,
            free_gpu_memory_fraction=free_gpu_memory_fraction,
            tokens_per_block=tokens_per_block,
            max_attention_window=max_attention_window_size or None,
            sink_token_length=sink_token_length,
            dtype=kv_cache_dtype,
        ),
        scheduler_config=SchedulerConfig(
            capacity_scheduler_policy=scheduler_policy  # type: ignore[arg-type]
        ),
        speculative_config=SpeculativeConfig(**drafting) if drafting else None,
        lora_config=LoraConfig(**lora) if lora or enable_lora else None,
        verify_key=verify_key,
        trust_engine=trust_engine,
        **layout_settings(tp_size, pp_size, ep_size, moe_tp_size),
        enable_attention_dp=enable_attention_dp,
        world_size=world_size,
        gpu_device_ids=None if gpu_device_ids is None else _numbers(gpu_device_ids),
        leader_address=leader_address,
        rank_timeout_seconds=rank_timeout_seconds,
        server_role=server_role,
        kv_transfer_timeout_ms=kv_transfer_timeout_ms,
        allowed_media_domains=allowed_media_domains or (),
        allowed_local_media_path=allowed_local_media_path,
    )


def layout_settings(*sizes: int | None) -> dict[str, Any]:
    """From --tp-size, --pp-size, --ep-size and --moe-tp-size."""
    return dict(zip(PARALLEL_SIZES, sizes, strict=True))


def _numbers(text: str) -> Any:
    """What is no number is left for the config to refuse."""
    return [int(word) if word.isdecimal() else word for word in text.replace(",", " ").split()]


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, an `EngineConfig`, by MODEL and the engine's flags."""
    shared = inspect.signature(engine_config).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    model, *flags = shared.values()
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (model, *own, *flags, context)]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        from stoker.checkpoint.manifest import open_engine
        from stoker.engine.ranks.launchers import follow_if_launched

        config = engine_config(**{name: values.pop(name) for name in shared})
        config = with_file_fields(config, values.pop("context"))
        if config.model != NO_MODEL:
            open_engine(config.model, config.verify_key)  # Before any process reads its templates.
        serving = values.get("triton")
        follow_if_launched(config, serving and serving.drain_seconds)
        command(config, **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def open_llm(config: EngineConfig, **options: Any) -> "LLM":
    """Starts an `LLM` from the shared flags, and `options` such as `skip_tokenizer_init`."""
    from stoker.api.llm import LLM

    settings = vars(config).copy()
    del settings["kv_transfer_timeout_ms"]
    if settings.pop("server_role"):
        raise ConfigError("--server-role is for `stoker serve`.")
    return LLM(**settings, **options)
