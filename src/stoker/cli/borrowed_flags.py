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
        switches="--disable-log-requests --disable-log-stats",
        valued="--log-level --uvicorn-log-level --log-info --log-warning --log-error",
    ),
    _Idle(
        "--model-repository",
        "Stoker has no such part of tritonserver",
        valued="--id --cache-config --response-cache-byte-size --rate-limit --rate-limit-resource "
        "--model-load-thread-count --buffer-manager-thread-count --repoagent-directory "
        "--grpc-infer-allocation-pool-size --grpc-infer-thread-count",
    ),
)
_INSTEAD = {
    "--gpu-memory-utilization": (
        "--free-gpu-memory-fraction",
        "which is the KV cache's share of what the weights leave, not of the whole card",
    ),
    "--lora-modules": ("--lora", "once for each NAME=PATH"),
    "--speculative-config": ("--speculative-decoding-mode", "or --draft-model"),
    "--swap-space": ("--kv-cache-host-memory-bytes", "in bytes"),
    "--enable-expert-parallel": ("--ep-size", "with the number of ranks"),
    "--data-parallel-size": ("--allow-routing", "on a server for each replica, and `stoker route`"),
}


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
        name = _own_spelling(written.replace("_", "-"), own)
        if not word.startswith("-"):
            result.arguments.append(word)
        elif name in own and own[name] and (equals or words):
            result.arguments += [name, _own_value(name, value if equals else words.pop(0))]
        elif name in own:
            result.arguments.append(name + equals + value)
        elif name == "--model" and "model" in own and (equals or words):
            result.arguments.insert(0, value if equals else words.pop(0))
        elif row := _idle_row(name, own):
            if name in row.valued.split() and not equals and words and words[0][:2] != "--":
                del words[0]
            result.idle.setdefault(row.reason, []).append(name)
        elif name in _INSTEAD and _INSTEAD[name][0] in own:
            raise ConfigError(f"Stoker has no {name}. Use {', '.join(_INSTEAD[name])}.")
        else:
            result.arguments.append(word)
    result.arguments += words
    return result


def is_idle(flag: str, own: Mapping[str, bool]) -> bool:
    return _idle_row(flag, own) is not None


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
