"""Takes a model through a recipe. Only one block is in memory at a time, in float32."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stoker.checkpoint.matrix import QuantizedMatrix
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.core.schemes import Scheme
from stoker.layers.block import Block
from stoker.layers.formats import needs_input_range, round_to_nearest, set_input_scale, stored_rows
from stoker.layers.rotary import RotaryTables
from stoker.ops.numbers import real_weights, round_matrix
from stoker.ops.operands import Linear
from stoker.tools.export import kv_scale_tensors, norm_tensors, stored_dtype
from stoker.tools.quantize import gptq, smoothing
from stoker.tools.quantize.calibration_text import calibration_rows
from stoker.tools.quantize.recipe import CalibrationText, Recipe
from stoker.tools.quantize.statistics import BlockStatistics, HiddenStates, InputStatistics
from stoker.worker import calibration
from stoker.worker.blueprint import check_cache_fits, read_blueprint
from stoker.worker.device import choose_device

logger = logging.getLogger(__name__)


@dataclass
class Piece:
    """Part of a finished model, by the names in its checkpoint."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    matrices: dict[str, QuantizedMatrix | None] = field(default_factory=dict)  # Every linear's.
    transposed: bool = False


class Quantizer:
    def __init__(self, config: EngineConfig, recipe: Recipe, text: CalibrationText) -> None:
        """`config` names the model and the device. Raises for whatever can be known early."""
        self.blueprint = blueprint = read_blueprint(config)
        if blueprint.quantization:
            raise ConfigError(
                f"{config.model} is already quantized as {blueprint.quantization}. "
                "Give the 16-bit model, or pass this one straight to `stoker build`."
            )
        if recipe.kv_cache_dtype == "auto":  # A cache that the model declares is calibrated anew.
            recipe = replace(recipe, kv_cache_dtype=blueprint.kv_cache_dtype)
        check_cache_fits(recipe.kv_cache_dtype, blueprint.family)
        family = blueprint.family
        if recipe.method in ("smoothquant", "awq") and (
            family.num_experts or not family.has_plain_blocks
        ):
            raise ConfigError(
                f"{recipe.qformat} rescales layers in a way that this model's do not allow. Use "
                "int4_gptq, a weight-only format, or one of FP8 or FP4."
            )
        self.recipe, self._device = recipe, choose_device(config.device)
        self.dtype = stored_dtype(recipe.dtype, blueprint)
        if recipe.dtype == "auto" and self.dtype == torch.float32:
            self.dtype = torch.float16
        self._rows: list[list[int]] = []
        if (
            recipe.method != "nearest"
            or recipe.kv_cache_dtype != "auto"
            or (recipe.scheme and needs_input_range(recipe.scheme))
        ):
            self._rows = calibration_rows(text, blueprint)
        elif text != CalibrationText(tokenizer=text.tokenizer):
            logger.info(
                "This format needs no calibration, so the flags for that make no difference."
            )
        self._misfits: set[int] = set()

    @property
    def num_pieces(self) -> int:
        return self.blueprint.family.num_layers + 2

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self._rows))

    def pieces(self) -> Iterator[Piece]:
        """The embedding, each block, and the head with any layer for drafting."""
        family, recipe = self.blueprint.family, self.recipe
        source = self.blueprint.open_source(self._device, torch.float32)
        embedding = family.embedding(source)
        states, longest = None, max(map(len, self._rows), default=1)
        tables = RotaryTables(family.max_seq_len, longest, self._device)
        if self._rows:
            states = HiddenStates(self._rows, embedding, recipe.method in ("awq", "gptq"))
        yield self._piece(embedding.named_tensors(), {})
        del embedding

        worst_cache_error = 0.0
        for index in range(family.num_layers):
            block = family.block(source, index)
            block.attention.rotary = tables.of(block.rotary or family.rotary)
            block.attention.kv_scales = None
            if states is None:
                matrices = {linear: self._round(linear, None) for linear in block.linears}
            else:
                matrices, cache_error = self._calibrate(block, states)
                worst_cache_error = max(worst_cache_error, cache_error)
            piece = self._piece(norm_tensors(*block.norms), matrices | dict.fromkeys(block.gates))
            piece.tensors |= kv_scale_tensors(block.attention)
            # Tables take the model's dtype, and the few small tensors keep all their digits.
            piece.tensors |= {
                k: x.to(self.dtype) if x.ndim == 2 else x for k, x in block.extras.items()
            }
            yield piece
        calibration.warn_of_harmful_cache(worst_cache_error, recipe.kv_cache_dtype)

        embedding, norm = family.embedding(source), family.final_norm(source)
        head, matrix = family.head(source, embedding), None
        if recipe.quantize_head:
            matrix = self._round(head, states.observe_head(norm, head) if states else None)
        piece = self._piece(norm_tensors(norm), {head: matrix})
        if head.weight is embedding.tokens:
            piece.tensors.pop(f"{family.head_name}.weight", None)
        if draft := family.draft_layer(source):  # No calibration text reaches it, so it stays wide.
            kept = self._piece(draft.named_tensors(), dict.fromkeys(draft.linears))
            piece.tensors |= kept.tensors | draft.block.extras
            piece.matrices |= kept.matrices
        source.refuse_left_overs(family.unused_prefixes)
        # Such as an encoder of images, without which other engines could not load the result.
        piece.tensors |= source.unused_tensors(family.unused_prefixes)
        yield piece

    def _calibrate(
        self, block: Block, states: HiddenStates
    ) -> tuple[dict[Linear, QuantizedMatrix | None], float]:
        """The block's matrices, and what a narrow cache costs its attention."""
        recipe, sample = self.recipe, states.sample()
        # GPTQ makes up for earlier blocks too, so it takes their output as it will really be.
        is_sequential = recipe.method == "gptq"
        statistics = states.observe(block, advance=not is_sequential)
        if not all(x.amax.isfinite().all() for x in statistics.inputs.values()):
            raise ModelError(
                f"The activations of {block.attention.name} are not finite. Check the weights."
            )
        self._smooth(block, statistics)
        cache_error = 0.0
        if recipe.kv_cache_dtype != "auto" and block.attention.num_parts:
            amax = statistics.kv_amax.amax(1)
            block.attention.kv_scales = calibration.kv_scales_for(amax, recipe.kv_cache_dtype)
            cache_error = calibration.cache_error(block, *sample, recipe.kv_cache_dtype)
        matrices = {x: self._round(x, statistics.inputs[x]) for x in block.linears}
        if is_sequential:
            for linear, matrix in matrices.items():
                linear.weight = linear.weight if matrix is None else real_weights(matrix)
            states.advance(block)
        return matrices, cache_error

    def _smooth(self, block: Block, statistics: BlockStatistics) -> None:
        method, scheme = self.recipe.method, self.recipe.scheme
        if scheme is None or method not in ("smoothquant", "awq"):
            return
        for link in smoothing.links_of(block, statistics, self.dtype):
            inputs = statistics.inputs[link.linear]
            if method == "smoothquant":
                factors = smoothing.smoothquant_factors(link, inputs, self.recipe.smoothing)
            else:
                fitted = scheme.fitted_to(link.linear.num_inputs)
                factors = smoothing.awq_factors(link, inputs, fitted or scheme)
            link.smooth(factors, inputs)

    def _round(self, linear: Linear, inputs: InputStatistics | None) -> QuantizedMatrix | None:
        scheme, weight = self._scheme_for(linear.num_inputs), linear.weight
        if scheme is None:
            return None
        if not weight.isfinite().all():
            raise ModelError(f"The weights of {next(iter(stored_rows(linear)))} are not finite.")
        amax = None
        if inputs is not None:
            amax = inputs.amax.amax() * calibration.HEADROOM.get(scheme.inputs or "", 1.0)
        scale_dtype = self.dtype if scheme.bits == 4 else torch.float32
        if scheme.name == "fp8_block":  # A block must not straddle layers that are stored apart.
            rows = list(stored_rows(linear).values())
            parts = [round_to_nearest(weight[each], scheme, amax, scale_dtype) for each in rows]
            return QuantizedMatrix.stack(parts).select(torch.cat(rows).argsort())
        if inputs is None or inputs.products is None:
            return round_to_nearest(weight, scheme, amax, scale_dtype)
        products = gptq.damped(inputs.products, inputs.num_tokens)
        clip = smoothing.best_clip(weight, products, scheme, scale_dtype)
        matrix = round_matrix(weight, scheme, scale_dtype, clip=clip)
        if self.recipe.method == "gptq":
            gptq.compensate(weight, products, matrix)
        set_input_scale(matrix, amax)
        return matrix

    def _scheme_for(self, width: int) -> Scheme | None:
        wanted = self.recipe.scheme
        fitted = wanted and wanted.fitted_to(width)
        if wanted and fitted != wanted and width not in self._misfits:
            self._misfits.add(width)
            outcome = "stay unquantized" if fitted is None else "get one scale for each row"
            if fitted and fitted.group_size:
                outcome = f"get groups of {fitted.group_size}"
            logger.warning(
                "Groups of %d do not divide %d inputs, so those layers %s.",
                *(wanted.group_size, width, outcome),
            )
        return fitted

    def _piece(
        self, tensors: dict[str, Tensor], matrices: dict[Linear, QuantizedMatrix | None]
    ) -> Piece:
        piece = Piece()
        for linear, matrix in matrices.items():
            piece.transposed = bool(linear.origin and linear.origin.transposed)
            for name, rows in stored_rows(linear).items():
                piece.matrices[name] = matrix and matrix.select(rows)
                if linear.bias is not None:
                    tensors[f"{name}.bias"] = linear.bias[rows]
                if matrix is None:
                    weight = linear.weight[rows]
                    tensors[f"{name}.weight"] = weight.T if piece.transposed else weight
        for name, tensor in tensors.items():
            piece.tensors[name] = tensor.to(self.dtype)
            if piece.tensors[name].isinf().any() and not tensor.isinf().any():
                raise ConfigError(f"{name} is too large for float16. Use --dtype bfloat16.")
        return piece
