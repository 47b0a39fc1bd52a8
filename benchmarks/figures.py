"""Every published GPU figure: its workload, and the best that others have published for an H100.

Published figures are TensorRT-LLM's best across releases unless `source` says otherwise. They
used real weights and were not rerun.
"""

from dataclasses import dataclass
from typing import Literal

Metric = Literal["throughput", "user_rate", "first_token", "peak_memory", "start", "round"]

UNITS: dict[Metric, str] = {
    "throughput": "tokens/s",
    "user_rate": "tokens/s",
    "first_token": "ms",
    "peak_memory": "GiB",
    "start": "s",
    "round": "ms",
}


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    group: str  # Rows of a group share one load of the model.
    metric: Metric
    lengths: tuple[int, int] = (128, 128)  # Prompt and output.
    counts: tuple[int, int] = (1, 1)  # Requests, or a peer's repeats: in a full and a short run.
    concurrency: int | None = None  # None queues every request at once.
    sampled: bool = False  # Temperature 0.8 with top-p 0.95.
    has_schema: bool = False  # Every request carries `RECORDS`.
    published: float | None = None
    source: str = "TensorRT-LLM"


@dataclass(frozen=True)
class Ratio:
    """One row over another from the same run."""

    name: str
    row: str
    base: str
    field: str = "value"


MANY, SOME, FEW = (30_000, 8192), (320, 96), (16, 4)
USERS = (5120, 2048)
# Too long to finish. Strings are bounded, since random weights would seldom close one.
RECORDS = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 30},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "editor", "viewer"]},
            "active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "active"],
        "additionalProperties": False,
    },
}

# fmt: off
ROWS = [
    Row("start-cold", "Start to ready, kernel cache empty", "server", "start"),
    Row("start-warm", "Start to ready, kernel cache warm", "server", "start"),
    Row("http-256", "256 users over HTTP", "server", "throughput", counts=USERS, concurrency=256),
    Row("grpc-256", "256 users over gRPC", "server", "throughput", counts=USERS, concurrency=256),
    Row("http-64", "64 users over HTTP", "server", "throughput", counts=(1280, 512),
        concurrency=64),
    Row("http-64-schema", "64 users with a JSON schema", "server", "throughput",
        counts=(1280, 512), concurrency=64, has_schema=True),

    Row("fp8-one-user", "One user, FP8", "fp8", "user_rate", counts=FEW, concurrency=1,
        published=227, source="NIM"),
    Row("fp8-first-token-128", "First token, 128", "fp8", "first_token", (128, 1), (64, 16), 1,
        published=6.5, source="TensorRT-LLM, 7B"),
    Row("fp8-first-token-2048", "First token, 2,048", "fp8", "first_token", (2048, 1), (64, 16), 1,
        published=32.4, source="TensorRT-LLM, 7B"),
    Row("fp8-one-user-32k", "One user at 32K, FP8", "fp8", "user_rate", (32_768, 128), (4, 1), 1),
    Row("fp8-16-users", "16 users, FP8", "fp8", "throughput", counts=SOME, concurrency=16),
    Row("fp8-128-128", "FP8, 128/128", "fp8", "throughput", counts=MANY, published=28_312),
    Row("fp8-sampled", "FP8, 128/128, sampled", "fp8", "throughput", counts=MANY, sampled=True),
    Row("fp8-256-users", "256 users in-process", "fp8", "throughput", counts=USERS,
        concurrency=256),
    Row("fp8-2048-128", "FP8, 2048/128", "fp8", "throughput", (2048, 128), (3000, 600),
        published=3496),
    Row("fp8-1000-1000", "FP8, 1000/1000", "fp8", "throughput", (1000, 1000), (3000, 1000),
        published=15_271),
    Row("fp8-128k-prompt", "A 128K prompt, peak memory", "fp8", "peak_memory", (131_040, 32)),
    Row("fp8-20000-2000", "FP8, 20000/2000", "fp8", "throughput", (20_000, 2000), (176, 44),
        published=1379),

    Row("bf16-one-user", "One user, bf16", "bf16", "user_rate", counts=FEW, concurrency=1,
        published=165, source="gpt-fast"),
    Row("bf16-16-users", "16 users, bf16", "bf16", "throughput", counts=SOME, concurrency=16),
    Row("bf16-128-128", "bf16, 128/128", "bf16", "throughput", counts=MANY, published=16_117),

    Row("int4-one-user", "One user, INT4", "int4", "user_rate", counts=FEW, concurrency=1,
        published=241, source="torchao"),
    Row("int4-16-users", "16 users, INT4", "int4", "throughput", counts=SOME, concurrency=16),
    Row("w4a8-16-users", "16 users, W4A8", "w4a8", "throughput", counts=SOME, concurrency=16),
    Row("int8-128-128", "INT8 W8A8, 128/128", "int8", "throughput", counts=MANY),
    Row("nvfp4-one-user", "One user, NVFP4", "nvfp4", "user_rate", counts=FEW, concurrency=1),
    Row("mxfp4-one-user", "One user, MXFP4", "mxfp4", "user_rate", counts=FEW, concurrency=1),
    Row("start-engine", "Start to ready, a trusted engine", "engine", "start"),

    Row("plain-round", "A plain step, one user", "plain", "round", (128, 512)),
    Row("plain-round-8k", "A plain step at 8K, one user", "plain", "round", (8192, 512)),
    Row("plain-one-user", "One user, no drafts", "plain", "throughput", counts=FEW, concurrency=1),
    Row("plain-64-users", "64 users, no adapters", "plain", "throughput", counts=(1280, 512),
        concurrency=64),
    Row("plain-256-users", "256 users, no drafts", "plain", "throughput", counts=USERS,
        concurrency=256),
    Row("ngram-round", "A step that verifies 8 drafts", "ngram", "round", (128, 512), FEW),
    Row("ngram-round-8k", "A step that verifies 8 drafts at 8K", "ngram", "round", (8192, 512),
        FEW),
    Row("eagle3-round", "An EAGLE-3 round of depth 4", "eagle3", "round", (128, 512), (32, 20)),
    Row("missing-one-user", "One user, drafts that miss", "eagle3", "throughput", counts=FEW,
        concurrency=1),
    Row("missing-256-users", "256 users, drafts that miss", "eagle3", "throughput", counts=USERS,
        concurrency=256),
    Row("lora-64-users", "64 users over 32 adapters", "lora", "throughput", counts=(1280, 512),
        concurrency=64),

    Row("mixtral-128-128", "Mixtral 8x7B, FP8, 128/128", "mixtral-8x7b", "throughput", counts=MANY,
        published=15_883),
    Row("gpt-oss-1000-1000", "gpt-oss-20b, 1000/1000", "gpt-oss-20b", "throughput", (1000, 1000),
        (3000, 1000), published=11_557),
    Row("qwen3-moe-one-user", "Qwen3-30B-A3B, FP8, one user", "qwen3-30b-a3b", "user_rate",
        counts=FEW, concurrency=1),

    Row("transformers-one-user", "transformers, one user", "transformers", "user_rate",
        counts=(2, 1), concurrency=1),
    Row("transformers-batch", "transformers, a static batch", "transformers", "throughput",
        counts=(2, 1), concurrency=512),
    Row("transformers-compiled", "transformers compiled, one user", "transformers", "user_rate",
        counts=(2, 1), concurrency=1),

    Row("untuned-one-user", "Untuned shape, one user", "untuned", "user_rate", counts=FEW,
        concurrency=1),
    Row("untuned-128-128", "Untuned shape, 128/128", "untuned", "throughput", counts=MANY),
]
# fmt: on

RATIOS = [
    Ratio("http-over-in-process", "http-256", "fp8-256-users"),
    Ratio("grpc-over-http", "grpc-256", "http-256"),
    Ratio("schema-over-plain", "http-64-schema", "http-64"),
    Ratio("sampled-over-greedy", "fp8-sampled", "fp8-128-128"),
    Ratio("int4-over-bf16", "int4-16-users", "bf16-16-users"),
    Ratio("int4-over-fp8", "int4-16-users", "fp8-16-users"),
    Ratio("int8-over-bf16", "int8-128-128", "bf16-128-128"),
    Ratio("nvfp4-over-fp8", "nvfp4-one-user", "fp8-one-user"),
    Ratio("mxfp4-over-fp8", "mxfp4-one-user", "fp8-one-user"),
    Ratio("verify-over-plain", "ngram-round", "plain-round"),
    Ratio("verify-over-plain-8k", "ngram-round-8k", "plain-round-8k"),
    Ratio("eagle3-over-plain", "eagle3-round", "plain-round"),
    Ratio("missing-over-plain-one-user", "missing-one-user", "plain-one-user"),
    Ratio("missing-over-plain-256-users", "missing-256-users", "plain-256-users"),
    Ratio("lora-over-plain", "lora-64-users", "plain-64-users"),
    Ratio("one-user-over-transformers", "bf16-one-user", "transformers-one-user"),
    Ratio("one-user-over-compiled", "bf16-one-user", "transformers-compiled"),
    Ratio("batch-over-transformers", "bf16-128-128", "transformers-batch"),
    Ratio("untuned-share-one-user", "untuned-one-user", "fp8-one-user", "share_of_limit"),
    Ratio("untuned-share-128-128", "untuned-128-128", "fp8-128-128", "share_of_limit"),
]
