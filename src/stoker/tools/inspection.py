"""`stoker inspect`: loads a model a block at a time, and says what would run."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import torch

from stoker.checkpoint.manifest import KERNELS, SIGNATURE, EngineFolder
from stoker.core.checks import Checks
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.layers.block import Block
from stoker.layers.census import Census
from stoker.layers.formats import matrix_of
from stoker.ops.cpu.matmul import choose_matmul
from stoker.ops.cpu.quantized_matmul import choose_quantized_matmul
from stoker.ops.kv_cache import CACHE_DTYPES, cache_shape, format_name, token_bytes
from stoker.ops.operands import Attention, DeltaRule, LatentAttention, Linear
from stoker.ops.reference import ReferenceOps
from stoker.parallel.fitting import check_layout
from stoker.worker import device as devices
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.capacity import DEFAULT_LIMITS
from stoker.worker.engine_kernels import adopt_tactics
from stoker.worker.loading import load_blocks
from stoker.worker.memory import describe_bytes

_ROWS = (1, 16, 128, 2048)
_ROLES = ("qkv", "attention_out", "mlp_in", "mlp_out")
_check = Checks(lambda message, _name: ConfigError(message))


@torch.inference_mode()
def describe_model(config: EngineConfig, card: str | None = None) -> str:
    blueprint, device = read_blueprint(config), devices.choose_device(config.device)
    config, family = blueprint.config, blueprint.family
    check_layout(layout := config.layout(blueprint.stored.layout), blueprint)
    runs_on = torch.device("cuda") if card else device
    dtype = devices.choose_dtype(config.dtype, runs_on, blueprint.stored.config)
    ops = _absent_card(card, dtype) if card else devices.make_ops(device, dtype)
    adopt_tactics(blueprint, ops)

    source = blueprint.open_source(device, dtype)
    embedding, examples, counts = family.embedding(source), dict[Hashable, Block](), Counter[Any]()
    cache_dtype, kv_bytes = CACHE_DTYPES.get(blueprint.kv_cache_dtype, dtype), 0
    extra_bytes = 0
    for block in load_blocks(blueprint, source, embedding, multiplies_fp4=ops.multiplies_fp4):
        extra_bytes += sum(x.nbytes for x in block.extras.values())
        kv_bytes += token_bytes(block.attention, cache_dtype)
        examples.setdefault(block.kind, block)
        counts[block.kind] += 1
    head, first = family.head(source, embedding), next(iter(examples.values()))
    is_tied = head.weight is embedding.tokens
    layers = [
        (role, linear, counts[kind])
        for kind, block in examples.items()
        for role, linear in _with_roles(block)
    ] + [("head", head, 1)]

    page_size = config.kv_cache_config.tokens_per_block or DEFAULT_LIMITS[runs_on.type][2]
    shape = cache_shape(first.attention, 1, page_size, cache_dtype)
    first.attention.cache = torch.empty(shape, dtype=cache_dtype, device="meta")
    tables = embedding.named_tensors().values()
    counted = layers[:-1] if is_tied else layers
    num_weights = Census(family).total
    if family.tied and not is_tied:  # A stored head that the config does not tell of.
        num_weights += embedding.tokens.numel()
    table_bytes = sum(x.nbytes for x in tables)
    layer_bytes = sum(x.size_bytes * n for _, x, n in counted) + extra_bytes
    facts = {
        "Model": f"{config.model} ({blueprint.stored.kind})",
        **(_engine_facts(blueprint.stored.engine) if blueprint.stored.engine else {}),
        **(
            {"Ranks": f"{layout}; all below is of the whole model"} if layout.world_size > 1 else {}
        ),
        "Shape": _shape(blueprint),
        "Parameters": f"{num_weights:,}",
        "Format": f"{blueprint.quantization or 'unquantized'}, computed in {format_name(dtype)}",
        "Weights": describe_bytes(table_bytes + layer_bytes),
        "Embedding": describe_bytes(table_bytes) + (", shared with the head" if is_tied else ""),
        "KV cache": f"{format_name(cache_dtype)}, {kv_bytes:,} bytes a token",
    }
    sizes = [
        (
            role,
            str(n),
            f"{len(x.weight)} x {x.num_inputs}",
            describe_bytes(n * x.size_bytes),
            _format(x),
        )
        for role, x, n in layers
    ]
    kernels = [row for role, x, _ in layers for row in _linear_kernels(role, x, ops)]
    where = ops.gpu.name if hasattr(ops, "gpu") else devices.describe_device(device)
    sections = [
        _table(list(facts.items())),
        _table([("Layer", "Count", "Shape", "Size", "Format"), *sizes]),
        _table([("Op", "Fused with it"), *_fusions(first, ops)]),
        _table(
            [("Op", "Tokens", f"Kernel on {where}"), *kernels, *_attention(first.attention, ops)]
        ),
    ]
    return "\n\n".join(sections)


def _with_roles(block: Block) -> Iterator[tuple[str, Linear]]:
    """A layer that few families have goes by the end of its stored name."""
    roles = dict(zip(block.linears, _ROLES, strict=False))
    roles |= {block.router.gate: "router"} if block.router else {}
    for linear in block.linears + block.gates:
        stored = next(iter(linear.origin.widths)) if linear.origin else ""
        yield roles.get(linear) or ".".join(stored.split(".")[-2:]), linear


def _absent_card(name: str, dtype: torch.dtype) -> ReferenceOps:
    try:
        from stoker.ops.cuda.backend import CudaOps
        from stoker.ops.cuda.cards import CARDS
    except ModuleNotFoundError:
        raise ConfigError("--gpu needs `pip install triton`.") from None
    card = CARDS[_check.choice("--gpu", name.upper().replace(" ", ""), list(CARDS))]
    return CudaOps(torch.device("meta"), dtype, replace(card))


def _engine_facts(engine: EngineFolder) -> dict[str, str]:
    manifest, target = engine.manifest, engine.manifest.target
    size = describe_bytes(sum(record.size_bytes for record in manifest.files.values()))
    num_kernels = sum(name.endswith(".cubin") for name in engine.names(KERNELS))
    signature = "present, not checked: pass --verify-key"
    if engine.is_verified or not (engine.folder / SIGNATURE).exists():
        signature = "verified" if engine.is_verified else "none"
    defaults = msgspec.to_builtins(manifest.defaults).items()
    return {
        "Engine": f"format {manifest.format_version}, built by Stoker {manifest.stoker_version}",
        "Files": f"{len(manifest.files)}, of {size}; every hash matches",
        "Signature": signature,
        "Built for": f"{target.gpu}, Triton {target.triton}: {num_kernels} compiled kernels"
        if target
        else "no GPU",
        "Defaults": ", ".join(f"{name} {value}" for name, value in defaults) or "none",
    }


def _shape(blueprint: Blueprint) -> str:
    family, heads = blueprint.family, blueprint.family.heads
    return (
        f"{type(family).__name__}: {family.num_layers} layers of width {family.hidden_size}, "
        f"{heads.num_query} heads and {heads.num_kv} KV heads of {heads.dim}, "
        f"{family.vocab_size:,} tokens, a context of {family.max_seq_len:,}"
    )


def _format(linear: Linear) -> str:
    if (matrix := matrix_of(linear)) is None:
        return format_name(linear.weight.dtype)
    extras = {", act-order": matrix.input_order, ", scaled inputs": matrix.input_gain}
    return str(matrix.scheme) + "".join(text for text, x in extras.items() if x is not None)


def _fusions(block: Block, ops: ReferenceOps) -> Iterator[tuple[str, str]]:
    def merged(linear: Linear) -> str:
        names = [name.rpartition(".")[2] for name in linear.origin.widths] if linear.origin else []
        if linear.num_experts:
            return f"{linear.num_experts} experts as one matrix"
        return f"{' + '.join(names)} as one matrix" if len(names) > 1 else ""

    def rounding(op: Any) -> str:
        return "FP8 rounding" if op.output_format else ""

    mlp_in = block.mlp_in
    activation = f"{'gated ' if mlp_in.gated else ''}{mlp_in.activation}"
    rope = "" if block.attention.rotary is None else "RoPE"
    on_gpu = {
        "norms": ["residual add", rounding(block.attention_norm)],
        "attention": [rope, "cache write", rounding(block.attention)],
        "mlp_in": [activation, rounding(mlp_in)],
    }
    parts = {"qkv": [merged(block.qkv)], "mlp_in": [merged(mlp_in)]}
    for op in ("norms", "qkv", "attention", "mlp_in"):
        fused = parts.get(op, []) + (on_gpu.get(op, []) if ops.is_capturable else [])
        yield op, ", ".join(filter(None, fused)) or "nothing"


def _linear_kernels(role: str, linear: Linear, ops: ReferenceOps) -> Iterator[tuple[str, str, str]]:
    if linear.num_experts:
        yield role, "any", "one grouped product" if ops.is_capturable else "one for each expert"
    elif ops.is_capturable:
        from stoker.ops.cuda.backend import CudaOps, linear_op_for

        assert isinstance(ops, CudaOps)
        op = linear_op_for(linear)
        ops.prepare(linear)
        for rows in _ROWS:
            tuned = ops.tactics.find(op.site_of(linear, ops.dtype), rows)
            tactic = tuned or op.default_tactic(ops.gpu, linear, ops.dtype, rows)
            yield role, str(rows), f"{tactic} ({'tuned' if tuned else 'default'})"
    elif linear.is_quantized:
        kind = choose_quantized_matmul(linear)
        yield role, "any", kind.name if kind else "PyTorch, widened for each product"
    else:
        yield role, "any", choose_matmul(linear.weight, linear.bias).name


def _attention(attention: Attention, ops: ReferenceOps) -> Iterator[tuple[str, str, str]]:
    if isinstance(attention, DeltaRule | LatentAttention):
        kind = "the gated delta rule" if isinstance(attention, DeltaRule) else "latent attention"
        yield "attention", "any", f"{'Triton' if ops.is_capturable else 'PyTorch'}, for {kind}"
        return
    if not ops.is_capturable:
        in_place = ops.dtype == torch.float32 and not attention.has_narrow_cache
        yield (
            "attention",
            "any",
            f"PyTorch, on {'pages in place' if in_place else 'gathered pages'}",
        )
        return

    from stoker.ops.cuda import attention as op
    from stoker.ops.cuda.backend import CudaOps

    assert isinstance(ops, CudaOps)
    for kind, sizes, default in [
        ("decode", _ROWS, op.default_decode_tactic),
        ("prompt", _ROWS[2:], op.default_prompt_tactic),
    ]:
        for rows in sizes:
            tuned = ops.tactics.find(op.site_of(kind, attention, ops.dtype), rows)
            tactic = tuned or default(ops.gpu, attention, ops.dtype, rows)
            yield "attention", str(rows), f"{tactic} ({'tuned' if tuned else 'default'})"


def _table(rows: list[Any]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)
