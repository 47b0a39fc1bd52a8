"""Recognises a draft's kind from its files, checks that it fits the target, and loads it."""

import re
from dataclasses import replace

from stoker.checkpoint import tensorrt_llm
from stoker.checkpoint.files import read_json
from stoker.checkpoint.hub import resolve_files, resolve_model
from stoker.checkpoint.manifest import open_engine
from stoker.checkpoint.vocabulary import read_vocabulary, vocabulary_file
from stoker.checkpoint.weights import Weights, open_weight_file, open_weights
from stoker.core.config import EngineConfig
from stoker.core.errors import ModelError
from stoker.core.speculative import SpeculativeConfig
from stoker.layers.decoder import Decoder
from stoker.layers.settings import Settings
from stoker.layers.source import CheckpointSource, RandomSource, Source
from stoker.models.eagle import SPARE_TENSORS, EagleModel, load_eagle
from stoker.models.mtp import as_draft_model
from stoker.ops.reference import ReferenceOps
from stoker.worker.blueprint import Blueprint, read_blueprint
from stoker.worker.drafters.base import DEFAULT_DEPTH, DEFAULT_FREE_DEPTH, ClientDrafter, Drafter
from stoker.worker.drafters.eagle import Eagle
from stoker.worker.drafters.heads import Medusa, ReDrafter
from stoker.worker.drafters.lookahead import LookaheadDrafter
from stoker.worker.drafters.model import ModelDrafter
from stoker.worker.drafters.ngram import NgramDrafter
from stoker.worker.loading import keep_inputs_wide, load_decoder

_MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_MEDUSA_TENSOR = re.compile(r"(medusa_head\.|)(\d+)\.(\d+)\.weight")


def load_drafter(
    config: SpeculativeConfig, blueprint: Blueprint, target: Decoder, ops: ReferenceOps
) -> Drafter:
    drafter = _load(config, blueprint, target, ops)
    drafter.num_target_layers = len(target.blocks)
    return drafter


def _load(
    config: SpeculativeConfig, blueprint: Blueprint, target: Decoder, ops: ReferenceOps
) -> Drafter:
    if config.mode == "ngram":
        return NgramDrafter(
            config.max_draft_len or DEFAULT_FREE_DEPTH, config.max_ngram_size, config.shares_outputs
        )
    if config.mode == "lookahead":
        depth = config.max_draft_len or DEFAULT_DEPTH
        return LookaheadDrafter(depth, config.max_ngram_size, config.tree_width)
    if config.mode == "mtp":
        return Eagle(config, _load_own_layer(blueprint, target, ops))
    if config.draft_model is None:
        return ClientDrafter(config.max_draft_len or DEFAULT_FREE_DEPTH)
    try:
        return _load_trained(config, config.draft_model, blueprint, target, ops)
    except ModelError as error:
        raise ModelError(f"{config.draft_model} cannot draft for this model. {error}") from None


def _load_own_layer(blueprint: Blueprint, target: Decoder, ops: ReferenceOps) -> EagleModel:
    """As it is stored: too small a part of a step to be worth calibrating."""
    try:
        layer = blueprint.family.draft_layer(blueprint.open_source(ops.device, ops.dtype))
    except ModelError as error:
        raise ModelError(f"This model cannot draft for itself. {error}") from None
    if layer is None:
        raise ModelError(
            "This model cannot draft for itself: its files hold no layer for multi-token "
            "prediction. If the original has one, build or quantize it again."
        )
    layer.block.attention.rotary = target.blocks[-1].attention.rotary
    for linear in layer.linears:
        if linear.num_experts or not ops.multiplies_fp4:
            keep_inputs_wide(linear)
    layer.block.fuse()
    for linear in layer.linears:
        ops.prepare(linear)
    return as_draft_model(layer, target)


def _load_trained(
    config: SpeculativeConfig, name: str, blueprint: Blueprint, target: Decoder, ops: ReferenceOps
) -> Drafter:
    is_dummy = blueprint.config.load_format == "dummy"
    folder = resolve_model(name, weights=False)
    stored = read_json(folder / "config.json")
    may_be_medusa = "medusa_num_heads" in stored or config.mode == "medusa"
    # These forms hold only whole models, and keep their weights in files of their own.
    is_whole = tensorrt_llm.is_checkpoint(stored) or open_engine(name) is not None
    weights = None if is_dummy or is_whole else _open_weights(name, may_be_medusa)
    kind = "draft_target" if is_whole else _kind_of(stored, weights, config.mode)
    if config.mode not in ("auto", kind):
        raise ModelError(f"Its files are for the mode {kind}, not {config.mode}.")
    if kind == "draft_target":
        return ModelDrafter(
            _load_model(name, blueprint, ops), config.max_draft_len or DEFAULT_DEPTH
        )

    settings, (vocab_size, hidden_size) = Settings(stored), target.embedding.tokens.shape
    hidden_key = "target_hidden_size" if "target_hidden_size" in settings else "hidden_size"
    for key, wanted in (("vocab_size", vocab_size), (hidden_key, hidden_size)):
        if settings.count(key, wanted) != wanted:
            raise ModelError(f"Its {key} is {settings.count(key)}, and the target's is {wanted}.")
    source: Source = RandomSource(ops.device, ops.dtype)
    if weights is not None:
        source = CheckpointSource(weights, "", ops.device, ops.dtype)
    if kind == "eagle":
        context = blueprint.config.max_seq_len or blueprint.family.max_seq_len
        model = load_eagle(stored, source, weights, target, ops, context)
        source.refuse_left_overs(SPARE_TENSORS)
        return Eagle(config, model)
    if kind == "redrafter":
        drafter = ReDrafter(config, target, source, ops, settings)
        source.refuse_left_overs(())
        return drafter
    if weights is None:
        shape = settings.count("medusa_num_heads"), settings.count("medusa_num_layers", 1)
        return Medusa(config, target, source, ops, "", shape)
    # Published configs can count fewer heads than their files hold.
    found = [match for each in weights.names() if (match := _MEDUSA_TENSOR.fullmatch(each))]
    if not found:
        raise ModelError(f"{weights.source} holds no Medusa heads.")
    return Medusa(config, target, source, ops, found[0][1], (len(found), int(found[0][3])))


def _open_weights(name: str, may_be_medusa: bool) -> Weights:
    if may_be_medusa:
        folder = resolve_files(name, _MEDUSA_FILES)
        for file in _MEDUSA_FILES:
            if (folder / file).is_file():
                return open_weight_file(folder / file)
    return open_weights(resolve_model(name))


def _kind_of(stored: dict, weights: Weights | None, asked: str) -> str:
    if stored.get("model_type") == "recurrent_drafting_drafter":
        return "redrafter"
    if "medusa_num_heads" in stored:
        return "medusa"
    if weights is not None:
        if asked == "medusa" and any(map(_MEDUSA_TENSOR.fullmatch, weights.names())):
            return "medusa"  # Its config may be the base model's, unchanged.
        return "eagle" if "fc.weight" in weights else "draft_target"
    return "eagle" if "draft_vocab_size" in stored or asked == "eagle" else "draft_target"


def _load_model(name: str, target: Blueprint, ops: ReferenceOps) -> Decoder:
    draft = read_blueprint(EngineConfig(model=name, load_format=target.config.load_format))
    ours, theirs = draft.family, target.family
    if ours.has_states:
        raise ModelError("A draft model cannot have recurrent layers. Try the mode mtp or ngram.")
    _check_tokenizers(draft, target)
    context = target.config.max_seq_len or theirs.max_seq_len
    if ours.rotary is None and ours.max_seq_len < context:
        raise ModelError(f"It has {ours.max_seq_len} positions. Lower --max-seq-len to that.")
    draft = replace(draft, config=replace(draft.config, max_seq_len=context), kv_cache_dtype="auto")
    return load_decoder(draft, draft.open_source(ops.device, ops.dtype), ops, theirs.vocab_size)


def _check_tokenizers(draft: Blueprint, target: Blueprint) -> None:
    """Added tokens may differ, as they do between a family's releases, and so may the padding."""
    ours, theirs = draft.family.vocab_size, target.family.vocab_size
    paths = [path for each in (draft, target) if (path := vocabulary_file(each.stored.folder))]
    if len(paths) < 2:
        if ours != theirs and target.config.load_format != "dummy":
            raise ModelError(
                f"It has {ours} logits, and the target has {theirs}. If they share a tokenizer, "
                "put its files in both folders."
            )
    # Files of two forms can spell a few tokens differently, so there equal sizes are enough.
    elif ours != theirs or all(path.name == "tokenizer.json" for path in paths):
        first, second = (read_vocabulary(x).get_vocab(with_added_tokens=False) for x in paths)
        if first != second:
            raise ModelError("Its tokenizer differs from the target's.")
