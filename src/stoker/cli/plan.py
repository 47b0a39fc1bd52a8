"""`stoker plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoker.cli.options import RevisionFlag
from stoker.core.checks import Checks
from stoker.core.config import KV_CACHE_DTYPES, KvCacheConfig
from stoker.core.errors import ConfigError
from stoker.core.layout import Layout
from stoker.core.schemes import SCHEMES

if TYPE_CHECKING:
    from stoker.tools.plan.sizing import Expected, Plan

_check = Checks(lambda message, _name: ConfigError(message))


def _flag(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, **options)


def plan(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A name, a folder, an engine or a config.json.")
    ],
    gpu: Annotated[str, _flag("h100 or h200.")] = "h100",
    input_len: Annotated[
        int | None, _flag("Tokens in a prompt. By default 1,024, if the context has room.", min=1)
    ] = None,
    output_len: Annotated[int | None, _flag("Tokens in an output. By default 256.", min=1)] = None,
    quantization: Annotated[
        str, _flag("A format, none, or auto: the most exact that fits.")
    ] = "auto",
    kv_cache_dtype: Annotated[str, _flag(f"One of {', '.join(KV_CACHE_DTYPES)}.")] = "auto",
    free_gpu_memory_fraction: Annotated[
        float,
        _flag(
            "The KV cache's share of what is free.",
            "--free-gpu-memory-fraction",
            "--kv-cache-free-gpu-memory-fraction",
        ),
    ] = KvCacheConfig.free_gpu_memory_fraction,
    tp_size: Annotated[
        int | None,
        _flag("Ranks that share each layer.", "--tp-size", "--tensor-parallel-size", min=1, max=64),
    ] = None,
    pp_size: Annotated[
        int | None,
        _flag("Stages of a pipeline.", "--pp-size", "--pipeline-parallel-size", min=1, max=16),
    ] = None,
    concurrency: Annotated[int | None, _flag("Most users on a replica.", min=1)] = None,
    requests_per_second: Annotated[float | None, _flag("The load to carry.")] = None,
    max_first_token_ms: Annotated[float | None, _flag("A target for the mean.")] = None,
    min_user_tokens_per_second: Annotated[float | None, _flag("A target for each user.")] = None,
    gpu_price: Annotated[float | None, _flag("Dollars for a GPU for an hour.")] = None,
    revision: RevisionFlag = None,
    as_json: Annotated[bool, _flag("Print JSON.", "--json")] = False,
) -> None:
    """Estimate fit, speed, GPUs and cost from a model's config. It needs no GPU."""
    import msgspec

    from stoker.checkpoint.model import open_model
    from stoker.tools.plan.sizing import Wanted, make_plan
    from stoker.tools.plan.speed import CARDS

    def positive(flag: str, value: float | None) -> float | None:
        return None if value is None else _check.number(flag, value, 1e-6, 1e9)

    wanted = Wanted(
        model="MODEL" if (is_file := Path(model).is_file()) else model,
        gpu=_check.choice("--gpu", gpu.lower(), list(CARDS)),
        input_len=input_len or 0,
        output_len=output_len or 0,
        quantization=_check.choice("--quantization", quantization, ["auto", "none", *SCHEMES]),
        kv_cache_dtype=_check.choice("--kv-cache-dtype", kv_cache_dtype, KV_CACHE_DTYPES),
        free_gpu_memory_fraction=_check.number(
            "--free-gpu-memory-fraction", free_gpu_memory_fraction, 0.01, 1
        ),
        layout=Layout(tp_size or 1, pp_size or 1) if tp_size or pp_size else None,
        concurrency=concurrency,
        requests_per_s=positive("--requests-per-second", requests_per_second),
        max_first_token_ms=positive("--max-first-token-ms", max_first_token_ms),
        min_user_tokens_per_s=positive("--min-user-tokens-per-second", min_user_tokens_per_second),
        gpu_price=positive("--gpu-price", gpu_price),
    )
    if is_file:
        stored = open_model(str(Path(model).parent), config_path=Path(model))
    else:
        stored = open_model(model, revision)
    result = make_plan(stored, wanted)
    print(msgspec.json.format(msgspec.json.encode(result).decode()) if as_json else _text(result))


def _text(plan: "Plan") -> str:
    size = plan.gpus_per_replica
    layout = f"{size} GPUs a replica, with {Layout(plan.tp_size, plan.pp_size)}"
    cost = plan.dollars_per_million_output_tokens
    rows = {
        "GPU": plan.gpu,
        "Fits": "on one GPU" if plan.fits else "not on one GPU",
        "Layout": layout if size > 1 else "one GPU a replica",
        "Weights": f"{plan.num_params / 1e9:,.2f}B parameters, "
        f"{plan.weight_bytes / 2**30:,.1f} GiB in {plan.quantization or '16 bits'}",
        "KV cache": f"{plan.kv_cache_bytes / 2**30:,.1f} GiB: {plan.max_sequences:,} whole "
        f"requests of {plan.kv_bytes_per_sequence / 2**20:,.1f} MiB",
        "One user": plan.one_user and _speeds(plan.one_user),
        "Under load": plan.loaded and f"{plan.loaded.concurrency:,} users; {_speeds(plan.loaded)}",
        "A replica": plan.loaded
        and f"{plan.loaded.output_tokens_per_s:,.0f} output tokens/s, "
        f"{plan.loaded.requests_per_s:,.2f} requests/s",
        "GPUs": plan.num_gpus and f"{plan.num_gpus:,}, with no headroom",
        "Cost": cost and f"${cost:,.3f} a million output tokens, with their prompts",
        "Command": plan.command,
    }
    return "\n".join([*(f"{name:<12}{text}" for name, text in rows.items() if text), *plan.notes])


def _speeds(expected: "Expected") -> str:
    first, rate = expected.first_token_ms, expected.user_tokens_per_s
    return f"first token in {first:,.1f} ms, then {rate:,.0f} tokens/s"
