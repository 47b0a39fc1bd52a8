"""Runs the model and then its reference, so that only one has to fit in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec import structs
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stoker.checkpoint.remote import is_remote
from stoker.core.checks import Checks
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, ModelError
from stoker.tools.bench.endpoint import Endpoint
from stoker.tools.documents import DocumentEncoder, read_documents
from stoker.tools.export import with_progress
from stoker.tools.verify import scores
from stoker.tools.verify.remote import RemoteSide
from stoker.tools.verify.scores import Divergence, Report
from stoker.tools.verify.sides import (
    Replay,
    StokerSide,
    TransformersSide,
    as_reference,
    import_transformers,
)
from stoker.worker.blueprint import Blueprint, read_blueprint

BACKENDS = ("auto", "transformers", "stoker")

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_STAGE_TOKENS = 128  # Of the first prompt, for finding where error enters.
_check = Checks(lambda message, _name: ConfigError(message))


@dataclass(frozen=True, kw_only=True)
class Trial:
    reference: str | None = None  # A model or a URL. None is the model itself, as it is stored.
    backend: str = "auto"
    prompts: Path | None = None
    window: int = 512
    max_tokens: int = 16
    tokenizer: str | None = None
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)


def verify(config: EngineConfig, trial: Trial) -> Report:
    blueprint = read_blueprint(config)
    encoder = DocumentEncoder(blueprint.stored.folder, trial.tokenizer, blueprint.family.vocab_size)
    reference = _choose_reference(blueprint, trial, encoder)
    context = blueprint.config.max_seq_len or blueprint.family.max_seq_len
    if not isinstance(reference, RemoteSide):
        context = min(context, reference.context)
    window = max(min(trial.window, context - max(trial.max_tokens, 1)), 2)
    prompts = list(encoder.windows(read_documents(trial.prompts or _BUILT_IN), window))
    if not prompts:
        raise ConfigError(f"{trial.prompts} holds no prompt of two tokens or more.")

    with tempfile.TemporaryDirectory(prefix="stoker-verify-") as spool:
        with closing(StokerSide(config)) as model:
            replays = model.replay(prompts, trial.max_tokens)
            for index, replay in enumerate(with_progress(replays, len(prompts), "Model", "prompt")):
                _write_spool(Path(spool, str(index)), replay)
            probe = prompts[0][: min(_STAGE_TOKENS, model.capacity.max_num_tokens)]
            sees_both = isinstance(reference, _LocalReference) and reference.has_same_layers
            stages = model.stages(probe) if sees_both and len(probe) > 1 else []
        replays = with_progress(_read_spool(spool, prompts), len(prompts), "Reference", "prompt")
        reference_stages: list[Tensor] = []
        if isinstance(reference, RemoteSide):
            comparisons = [reference.compare(*replay) for replay in replays]
            description = reference.description
        else:
            with closing(reference.start()) as side:
                comparisons = [scores.compare(*x, side.logits(x.ids)) for x in replays]
                reference_stages = side.stages(probe, stages) if stages else []
            description = side.description
        names = {"model": config.model, "reference": trial.reference or config.model}
        report = scores.summarize(
            comparisons,
            prompts,
            model_runs_on=model.description,
            reference_runs_on=description,
            **names,
        )
        if divergence := report.first_divergence:
            ids = load_file(Path(spool, str(divergence.prompt - 1)))["ids"].tolist()
            report.first_divergence = _in_words(divergence, ids, encoder)
    report.kl_is_lower_bound = isinstance(reference, RemoteSide)
    if stages:
        scores.add_stage_errors(report, stages, reference_stages)
    return report


@dataclass(frozen=True)
class _LocalReference:
    blueprint: Blueprint
    uses_transformers: bool
    has_same_layers: bool

    @property
    def context(self) -> int:
        """The longest text that it can score. Stoker's loop needs room for one token more."""
        longest = self.blueprint.config.max_seq_len or self.blueprint.family.max_seq_len
        return longest if self.uses_transformers else longest - 1

    def start(self) -> StokerSide | TransformersSide:
        if self.uses_transformers:
            return TransformersSide(self.blueprint)
        return StokerSide(self.blueprint.config)


def _choose_reference(
    model: Blueprint, trial: Trial, encoder: DocumentEncoder
) -> RemoteSide | _LocalReference:
    backend = _check.choice("--reference-backend", trial.backend, BACKENDS)
    name = trial.reference or model.config.model
    if "://" in name and not is_remote(name):
        if backend != "auto":
            raise ConfigError("A URL runs its own model. Leave out --reference-backend.")
        endpoint = Endpoint(url=name, model=trial.served_model_name, api_key=trial.api_key)
        return RemoteSide(endpoint, encoder.text.require_tokenizer("A URL", "reference"))
    if trial.served_model_name is not None or trial.api_key is not None:
        raise ConfigError("--served-model-name and --api-key are for a --reference that is a URL.")
    blueprint = read_blueprint(as_reference(model.config, name))
    if backend == "auto" and trial.reference is None and not blueprint.stored.is_plain:
        raise ConfigError(f"Name the model that {name} was made from, as --reference.")
    uses_transformers = backend == "transformers" or (
        backend == "auto" and blueprint.stored.is_plain
    )
    if uses_transformers:
        import_transformers()
        if model.config.load_format == "dummy":
            raise ConfigError("transformers cannot share random weights. Leave out --load-format.")
    ours, theirs = model.family, blueprint.family
    if abs(ours.vocab_size - theirs.vocab_size) >= 128:  # More than padding.
        raise ModelError(
            f"The model has {ours.vocab_size:,} tokens and the reference {theirs.vocab_size:,}, "
            "so their predictions cannot be compared."
        )
    is_alike = (ours.num_layers, ours.hidden_size) == (theirs.num_layers, theirs.hidden_size)
    return _LocalReference(blueprint, uses_transformers, is_alike)


def _write_spool(path: Path, replay: Replay) -> None:
    try:
        save_file({"ids": torch.tensor(replay.ids), "logits": replay.logits}, path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot keep logits in {path.parent} ({error}). Give fewer prompts, or set TMPDIR to "
            "a folder with room."
        ) from None


def _read_spool(spool: str, prompts: list[list[int]]) -> Iterator[Replay]:
    for index in range(len(prompts)):
        tensors = load_file(Path(spool, str(index)))
        yield Replay(tensors["ids"].tolist(), tensors["logits"])


def _in_words(divergence: Divergence, ids: list[int], encoder: DocumentEncoder) -> Divergence:
    try:
        decode = encoder.text.require_tokenizer("Text", "prompts").decode
    except ModelError:  # Prompts of token ids need no tokenizer.
        return divergence
    theirs = divergence.reference_token_id
    return structs.replace(
        divergence,
        before=decode(ids[: divergence.position][-8:]),
        token=decode([divergence.token_id]),
        reference_token=decode([theirs]) if theirs >= 0 else "",
    )
