"""A model that is quantized already, on its way into TensorRT-LLM's format unchanged."""

from collections.abc import Iterator

import torch
from msgspec import structs

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.checkpoint.producers.modelopt import ALGORITHMS
from stoker.checkpoint.tensorrt_llm import DEFERRED_ALGORITHMS
from stoker.core.errors import ConfigError
from stoker.layers.formats import matrix_of, stored_rows
from stoker.ops.operands import Linear
from stoker.tools.export import kv_scale_tensors, norm_tensors, stored_dtype
from stoker.tools.quantize.quantizer import Piece
from stoker.worker.blueprint import Blueprint

# ModelOpt's own, which TensorRT-LLM's checkpoints do not have.
_FOREIGN_ALGORITHMS = ("FP8_PB_WO", "W4A16_NVFP4")


class QuantizedInput:
    """It takes a `Quantizer`'s place."""

    def __init__(self, blueprint: Blueprint, dtype: str) -> None:
        self._blueprint, self.num_pieces = blueprint, blueprint.family.num_layers + 2
        self.dtype = stored_dtype(dtype, blueprint)
        if blueprint.scheme_to_apply:
            raise self._refusal("weights that are rounded only as they load")
        if len(set(blueprint.schemes)) != 1:
            raise self._refusal("a mix of formats")
        self.scheme = scheme = blueprint.schemes[0]
        any_groups = {"group_size": 128} if scheme.weights == "int4" and scheme.group_size else {}
        names = [
            name
            for name, (_, known) in ALGORITHMS.items()
            if known == structs.replace(scheme, **any_groups)
            and name not in (*DEFERRED_ALGORITHMS, *_FOREIGN_ALGORITHMS)
        ]
        if not names:
            raise self._refusal(str(scheme))
        self.algorithm = names[0]

    def pieces(self) -> Iterator[Piece]:
        family, stored = self._blueprint.family, self._blueprint.stored.quantization
        source = self._blueprint.open_source(torch.device("cpu"), self.dtype)
        embedding = family.embedding(source)
        yield Piece(embedding.named_tensors())
        for index in range(family.num_layers):
            block = family.block(source, index)
            piece = Piece(norm_tensors(*block.norms))
            if stored and stored.has_kv_scales:
                piece.tensors |= kv_scale_tensors(block.attention)
            for linear in block.linears:
                matrix = self._matrix(linear)
                for name, rows in stored_rows(linear).items():
                    piece.matrices[name] = matrix.select(rows)
                    # Queries, keys and values become one layer.
                    self._check_scales(matrix if linear is block.qkv else matrix.select(rows))
                    if linear.bias is not None:
                        piece.tensors[f"{name}.bias"] = linear.bias[rows]
            yield piece
        head = family.head(source, embedding)
        if head.is_quantized:
            raise self._refusal("a quantized head")
        yield Piece(norm_tensors(family.final_norm(source)) | {"lm_head.weight": head.weight})
        source.refuse_left_overs(family.unused_prefixes)

    def _matrix(self, linear: Linear) -> QuantizedMatrix:
        matrix = matrix_of(linear)
        if matrix is None or matrix.scheme != self.scheme:
            raise self._refusal("a mix of formats")
        if matrix.input_order is not None or matrix.input_gain is not None:
            raise self._refusal("act-order or scaled inputs")
        return matrix.unpack()

    def _check_scales(self, matrix: QuantizedMatrix) -> None:
        shared = matrix.scales if self.algorithm == "FP8" else matrix.row_scales
        if shared is not None and (shared != shared[0]).any():
            raise self._refusal("several scales where a layer may have one")

    def _refusal(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self._blueprint.config.model} has {what}, which Stoker cannot write in "
            "TensorRT-LLM's format. Convert the 16-bit model, or give this one to `stoker build`, "
            "which also writes each rank's weights apart."
        )
