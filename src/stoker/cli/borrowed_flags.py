"""Lets a command line that was written for vLLM, trtllm-serve or tritonserver start Stoker.

A flag with the same meaning is renamed, one that chooses nothing here is reported, and one that
means something else is refused with what to use. A command's own flag always comes first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.core.errors import ConfigError

RENAMED = {
    "--max-model-len": "--max-seq-len",
    "--max-num-seqs": "--max-batch-size",
    "--max-num-batched-tokens": "--max-num-tokens",
    "--block-size": "--tokens-per-block",
    "--enable-prefix-caching": "--enable-block-reuse",
    "--no-enable-prefix-caching": "--disable-block-reuse",
    "--no-enable-chunked-prefill": "--disable-chunked-prefill",
    "--enforce-eager": "--disable-cuda-graphs",
    "--enable-log-requests": "--log-requests",
    "--api-server-count": "--num-frontends",
    "--hf-revision": "--revision",
    "--model-repo": "--model-repository",
    "-tp": "--tp-size",
    "-pp": "--pp-size",
    "--tp": "--tp-size",
    "--pp": "--pp-size",
    "--ep": "--ep-size",
    # Stoker's commands follow different programs, and so differ among themselves.
    "--model": "--model-dir",
    "--quantization": "--qformat",
    "--qformat": "--quantization",
}
_VALUES = {
    "--dtype": {
        **dict.fromkeys(("half", "fp16"), "float16"),
        **dict.fromkeys(("float", "fp32"), "float32"),
        "bf16": "bfloat16",
    },
    "--kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "--log-format": {"default": "text"},
}
_STORED_FORMATS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt")


@dataclass(frozen=True)
class _Idle:
    beside: str  # They are known to the commands that have this flag.
    reason: str
    switches: str = ""
    valued: str = ""


_IDLE = (
    _Idle("--revision", "a model's own code is never run", switches="--trust-remote-code"),
    _Idle(
        "--load-format",
        "Stoker has one runtime, which needs no such setting",
        valued="--backend --distributed-executor-backend --guided-decoding-backend "
        "--gpus-per-node --num-postprocess-workers --max-beam-width",
    ),
    _Idle(
        "--port",
        "the chat template decides how tool calls and reasoning are read",
        switches="--enable-auto-tool-choice",
        valued="--tool-call-parser --tool-parser --reasoning-parser",
    ),
    _Idle(
        "--port",
        "the log has one level, and --log-requests adds a line for each request",
        switches="--disable-log-requests --disable-log-stats --log",
        valued="--log-level --uvicorn-log-level --log-info --log-warning --log-error --log-verbose",
    ),
    _Idle(
        "--model-repository",
        "Stoker has no such part of tritonserver",
        switches="--disable-auto-complete-config",
        valued="--id --backend-config --backend-directory --repoagent-directory --host-policy "
        "--strict-model-config --cache-config --cache-directory --response-cache-byte-size "
        "--rate-limit --rate-limit-resource --model-load-thread-count --model-load-retry-count "
        "--buffer-manager-thread-count --http-thread-count --grpc-infer-thread-count "
        "--grpc-infer-allocation-pool-size --grpc-max-response-pool-size "
        "--grpc-infer-response-compression-level --pinned-memory-pool-byte-size "
        "--cuda-memory-pool-byte-size --cuda-virtual-address-size --enable-peer-access "
        "--min-supported-compute-capability",
    ),
    _Idle(
        "--model-repository",
        "Stoker starts its own ranks",
        switches="--multi-model --force --oversubscribe --no-mpi",
        valued="--tritonserver --tensorrt-llm-model-name",
    ),
)
_DATA_PARALLEL = ("--data-parallel-size", "-dp")
# Each with a flag of the commands that know it, and what to do. To turn one off is no mistake.
_REFUSED = {
    "--gpu-memory-utilization": (
        "--free-gpu-memory-fraction",
        "Use --free-gpu-memory-fraction, which is the KV cache's share of what the weights leave, "
        "not of the whole card",
    ),
    "--lora-modules": ("--lora", "Use --lora, once for each NAME=PATH"),
    "--speculative-config": ("--draft-model", "Use --speculative-decoding-mode, or --draft-model"),
    "--swap-space": ("--kv-cache-host-memory-bytes", "Use --kv-cache-host-memory-bytes"),
    **dict.fromkeys(
        ("--enable-expert-parallel", "-ep"),
        ("--ep-size", "Use --ep-size, with the number of ranks"),
    ),
    **dict.fromkeys(
        _DATA_PARALLEL,
        (
            "--allow-routing",
            "Use --allow-routing on a server for each replica, and `stoker route`. To divide "
            "experts among the replicas, use --ep-size with --enable-attention-dp",
        ),
    ),
    "--download-dir": ("--revision", "Set the variable HF_HUB_CACHE"),
    "--hf-token": ("--revision", "Set the variable HF_TOKEN"),
    "--trace-config": ("--port", "Use --otlp-traces-endpoint"),
    "--model-config-name": ("--model-repository", "Copy that config to config.pbtxt"),
    "--model-namespacing": ("--model-repository", "Give each model a name of its own"),
    "--model-load-gpu-limit": ("--model-repository", "Give each model a gpu_memory_budget"),
    "--allow-client-shm": ("--model-repository", "Send tensors in the request itself"),
    **dict.fromkeys(
        ("--reuse-http-port", "--reuse-grpc-port"),
        ("--port", "Use --num-frontends, or `stoker route` over several servers"),
    ),
    **dict.fromkeys(
        ("--http-header-forward-pattern", "--grpc-header-forward-pattern"),
        ("--model-repository", "Send such a value as an input, which a hook can read"),
    ),
    **dict.fromkeys(
        ("--allow-sagemaker", "--allow-vertex-ai"),
        ("--model-repository", "Use the routes under /v1 and /v2"),
    ),
}
_OFF = ("false", "off", "0")


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    idle: dict[str, list[str]] = field(default_factory=dict)  # Flags, by their reason.


def translate(arguments: list[str], own: Mapping[str, bool]) -> Translation:
    """`own` has each of the command's flags, with whether it takes a value, and any `model`."""
    result, words = Translation(), list(arguments)
    if "--model-dir" in own and words and not words[0].startswith("-"):
        words.insert(0, "--model-dir")
    while words and words[0] != "--":
        word = words.pop(0)
        written, equals, value = word.partition("=")
        name = _own_spelling(_dashed(written), own)
        if not word.startswith("-"):
            result.arguments.append(word)
        elif name in own and own[name] and (equals or words):
            if not equals and (following := _dashed(words[0].partition("=")[0])) in own:
                raise ConfigError(f"{name} needs a value, but the flag {following} comes next.")
            result.arguments += [name, _own_value(name, value if equals else words.pop(0))]
        elif name in own:
            result.arguments.append(name + equals + value)
        elif name == "--model" and "model" in own and (equals or words):
            result.arguments.insert(0, value if equals else words.pop(0))
        elif row := _idle_row(name, own):
            if name in row.valued.split() and not equals and words and words[0][:2] != "--":
                del words[0]
            result.idle.setdefault(row.reason, []).append(name)
        elif is_lacking(name, own):
            check_off(name, value if equals else "".join(words[:1]), name)
            if not equals:
                del words[0]
            result.idle.setdefault("it is always off", []).append(name)
        else:
            result.arguments.append(word)
    result.arguments += words
    return result


def is_idle(flag: str, own: Mapping[str, bool]) -> bool:
    return _idle_row(flag, own) is not None


def is_lacking(flag: str, own: Mapping[str, bool]) -> bool:
    return flag in _REFUSED and _REFUSED[flag][0] in own


def check_off(flag: str, value: str, written: str) -> None:
    """For a flag that Stoker lacks."""
    if value.lower() not in (("1",) if flag in _DATA_PARALLEL else _OFF):
        raise ConfigError(f"Stoker has no {written}. {_REFUSED[flag][1]}.")


def _dashed(flag: str) -> str:
    return flag.replace("_", "-")


def _own_spelling(name: str, own: Mapping[str, bool]) -> str:
    return RENAMED[name] if name not in own and RENAMED.get(name) in own else name


def _own_value(name: str, value: str) -> str:
    if name == "--quantization" and value in _STORED_FORMATS:
        raise ConfigError(
            f"Leave out --quantization {value}: a quantized model's files say what it is. "
            "To make one, use `stoker quantize`."
        )
    return _VALUES.get(name, {}).get(value, value)


def _idle_row(name: str, own: Mapping[str, bool]) -> _Idle | None:
    rows = (row for row in _IDLE if row.beside in own)
    return next((row for row in rows if name in f"{row.switches} {row.valued}".split()), None)
