"""The models in the folders that `--model-repository` names.

A name is only ever looked up among the folders' entries, so none can reach outside them.
"""

import contextlib
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from stoker.checkpoint.hub import resolve_model
from stoker.checkpoint.remote import is_remote, mirror
from stoker.core.checks import Checks, quoted
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, ModelError, StokerError
from stoker.protocols.job import Json
from stoker.protocols.triton.pipeline import Behaviour
from stoker.server.models.specs import Kind, ModelSpec, Step
from stoker.server.repository import model_folder, pbtxt, signatures, weights
from stoker.server.repository.engine_spec import find_weights, read_engines
from stoker.server.repository.model_folder import CONFIG_NAME
from stoker.server.repository.model_yaml import read_model_yaml
from stoker.server.repository.parameters import Notes, Parameters, note_no_effect, set_parameters
from stoker.server.repository.placeholders import how_to_fill
from stoker.server.settings import RepositoryOptions
from stoker.text.model_text import TextSource

_PATH_PARAMETERS = (
    "gpt_model_path",
    "engine_dir",
    "tokenizer_dir",
    "draft_model_path",
    "lora_prefetch_dir",
)
_DRAFT = "tensorrt_llm_draft_model_name"

_check = Checks(lambda message, _name: ModelError(f"In triton_config: {message}"))


class Repository:
    def __init__(self, options: RepositoryOptions, defaults: EngineConfig) -> None:
        self._urls = list(filter(is_remote, options.folders))
        if self._urls and options.control_mode == "poll":
            raise ConfigError(
                f"{self._urls[0]} cannot be polled. Use --model-control-mode explicit."
            )
        self._roots = [
            mirror(each) if is_remote(each) else Path(os.path.abspath(os.path.expanduser(each)))
            for each in options.folders
        ]
        self._allows_hooks = options.allows_hooks
        self._drafts = options.drafts
        self._defaults = defaults
        for given, root in zip(options.folders, self._roots, strict=True):
            if "://" in given and not is_remote(given):
                raise ConfigError(f"{given} is not a folder, nor under s3:// or gs://.")
            if (root / CONFIG_NAME).exists() or (root / "config.json").exists():
                raise ConfigError(
                    f"{given} is one model. --model-repository takes a folder of models, each with "
                    f"a {CONFIG_NAME}, as `stoker repository init` writes."
                )
        for name in {*self._drafts, *self._drafts.values()} - self._folders().keys():
            raise ConfigError(
                f"--target-model and --draft-model name the repository's models. "
                f"It has no {quoted(name)}."
            )

    def names(self) -> list[str]:
        return list(self._folders())

    def stamp(self, name: str) -> str:
        return weights.stamp_of(self._folders().get(name))

    def read(self, name: str, config_json: str | None = None) -> list[ModelSpec]:
        for url in self._urls:
            mirror(url)
        try:
            folder, config = self._config(name, config_json)
            versions = model_folder.choose_versions(config, folder)
            return [self._read_version(config, folder / str(each)) for each in versions]
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def _folders(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for root in dict.fromkeys(self._roots):
            try:
                paths = [path for path in sorted(root.iterdir()) if _may_be_model(path)]
            except OSError as error:
                raise ConfigError(f"Cannot read the repository {root}: {error.strerror}.") from None
            for path in paths:
                if found.setdefault(path.name, path) != path:
                    raise ConfigError(f"{found[path.name]} and {path} have the same name.")
        return found

    def _config(self, name: str, config_json: str | None = None) -> tuple[Path, Json]:
        if (folder := self._folders().get(name)) is None:
            raise ModelError(f"The repository has no model {quoted(name)}.")
        if config_json is None:
            config = pbtxt.read_config(folder / CONFIG_NAME)
        else:
            config = pbtxt.parse_config_json(config_json)
            self._confine_paths(config, folder)
        model_folder.complete_config(config, folder)
        return folder, config

    def _confine_paths(self, config: Json, folder: Path) -> None:
        """A config from the network may name what the one on disk does, or what is inside."""
        trusted = {}
        with contextlib.suppress(StokerError):
            trusted = set_parameters(pbtxt.read_config(folder / CONFIG_NAME))
        for name, value in set_parameters(config).items():
            if name in _PATH_PARAMETERS and value != trusted.get(name):
                real = os.path.realpath(folder / value.replace("\0", ""))
                is_inside = any(Path(real).is_relative_to(root.resolve()) for root in self._roots)
                if not is_inside or not os.path.isdir(real):
                    raise ModelError(f"{name} must be a folder inside the model repository.")
                config["parameters"][name]["string_value"] = real

    def _kind_of(self, name: str) -> Kind:
        try:
            folder, config = self._config(name)
            return model_folder.kind_of(config, folder)
        except ModelError as error:
            raise ModelError(f"It depends on {quoted(name)}: {error}") from None

    def _read_version(self, config: Json, folder: Path) -> ModelSpec:
        notes: Notes = []
        kind, parameters = model_folder.kind_of(config, folder.parent), Parameters(config)
        model_folder.note_idle_fields(config, kind, notes)
        model_folder.note_left_behind(kind, folder, notes)
        fields: dict[str, Any] = {}
        mapped_roles = None
        if kind == "engine":
            arguments = read_model_yaml(folder)
            config = _with_triton_config(config, arguments.get("triton_config", {}), notes)
            paired = partial(self._paired_tokenizer, config["name"])
            draft = self._paired_draft(config["name"])
            fields = read_engines(
                config, parameters, arguments, folder, self._defaults, paired, draft, notes
            )
        elif kind == "ensemble":
            fields["steps"], mapped_roles = signatures.read_ensemble(config, self._kind_of)
        elif kind == "bls":
            fields["steps"] = self._bls_steps(parameters)
        else:
            fields = _read_text_step(kind, parameters, folder.parent)
        hook = model_folder.read_hook(
            config, kind, folder, is_allowed=self._allows_hooks, notes=notes
        )
        signature = signatures.read_signature(config, kind, mapped_roles)
        # An ensemble's preprocessing makes the same check, and knows whether it has a hook.
        signatures.check_required_inputs(signature, has_hook=bool(hook) or kind == "ensemble")
        signatures.check_outputs(signature, kind, notes)
        behaviour = _read_behaviour(config, kind, parameters, notes)
        parameters.finish(notes)
        return ModelSpec(
            name=config["name"],
            version=int(folder.name),
            kind=kind,
            config=config,
            signature=signature,
            behaviour=behaviour,
            hook=hook,
            notes=notes,
            **fields,
        )

    def _bls_steps(self, parameters: Parameters) -> list[Step]:
        engine = parameters.text("tensorrt_llm_model_name") or "tensorrt_llm"
        wanted = {
            "preprocessing": "preprocessing",
            engine: "engine",
            "postprocessing": "postprocessing",
        }
        for name, kind in wanted.items():
            if self._kind_of(name) != kind:
                raise ModelError(f"It depends on {quoted(name)}, which is another kind of model.")
        if draft := parameters.text(_DRAFT):
            if self._kind_of(draft) != "engine" or draft == engine:
                raise ModelError(f"{_DRAFT} must name another engine, not {quoted(draft)}.")
            if self._draft_names(engine) != {draft}:
                raise ModelError(f"{_DRAFT} must be in the config on disk, which its engine reads.")
        return list(map(Step, wanted))

    def _draft_names(self, name: str) -> set[str]:
        drafts = {self._drafts[name]} if name in self._drafts else set()
        for other in self.names():
            with contextlib.suppress(ModelError):
                values = set_parameters(self._config(other)[1])
                if (
                    _DRAFT in values
                    and values.get("tensorrt_llm_model_name", "tensorrt_llm") == name
                ):
                    drafts.add(values[_DRAFT])
        if len(drafts) > 1:
            raise ModelError(f"{quoted(name)} can have one draft model, not {sorted(drafts)}.")
        return drafts

    def _paired_draft(self, name: str) -> str | None:
        """The target's own engine runs the draft, so it loads the draft's weights itself."""
        for draft in self._draft_names(name):
            try:
                folder, config = self._config(draft)
                latest = folder / str(model_folder.choose_versions(config, folder)[-1])
                return find_weights(Parameters(config), read_model_yaml(latest), latest, [])
            except ModelError as error:
                raise ModelError(f"Its draft model is {quoted(draft)}: {error}") from None
        return None

    def _paired_tokenizer(self, name: str) -> str | None:
        """An engine's folder seldom has a tokenizer, but the preprocessing before it does."""
        candidates = []
        for other in self.names():
            with contextlib.suppress(ModelError):
                steps = self._config(other)[1].get("ensemble_scheduling", {}).get("step", [])
                if any(step["model_name"] == name for step in steps):
                    candidates += [step["model_name"] for step in steps]
        for step_name in (*candidates, "preprocessing"):
            with contextlib.suppress(ModelError):
                folder, config = self._config(step_name)
                if path := set_parameters(config).get("tokenizer_dir"):
                    return weights.locate(path, folder)
        return None


def _may_be_model(path: Path) -> bool:
    is_clutter = path.name.startswith((".", "__")) or path.name == "lost+found"
    return path.name.isprintable() and not is_clutter and path.is_dir()


def _read_text_step(kind: Kind, parameters: Parameters, folder: Path) -> dict[str, Any]:
    if (named := parameters.text("tokenizer_dir")) is None:
        raise ModelError(f"tokenizer_dir is not filled in. {how_to_fill(folder, 'tokenizer_dir')}")
    try:
        tokenizer = str(resolve_model(weights.locate(named, folder), weights=False))
    except ModelError as error:
        raise ModelError(f"Its tokenizer_dir cannot be used. {error}") from None
    if kind == "preprocessing":
        keeps = parameters.flag("add_special_tokens")
    else:
        keeps = parameters.flag("skip_special_tokens") is False
    return {
        "text": TextSource(tokenizer, tokenizer),
        "files_stamp": weights.stamp_of(tokenizer),
        "keeps_special_tokens": keeps,
    }


def _with_triton_config(config: Json, overrides: Json, notes: Notes) -> Json:
    """The `llmapi` template keeps two of the config's fields in model.yaml."""
    config = config.copy()
    if "max_batch_size" in overrides:
        config["max_batch_size"] = _check.integer("max_batch_size", overrides["max_batch_size"], 0)
    if "decoupled" in overrides:
        is_decoupled = _check.flag("decoupled", overrides["decoupled"])
        config["model_transaction_policy"] = {"decoupled": is_decoupled}
    note_no_effect(
        notes, [quoted(x) for x in overrides if x not in ("max_batch_size", "decoupled")]
    )
    return config


def _read_behaviour(config: Json, kind: Kind, parameters: Parameters, notes: Notes) -> Behaviour:
    is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
    fields: dict[str, Any] = {}
    if kind == "engine":
        # The `llmapi` template leaves the prompt out, and repeats the text so far in a stream.
        is_llmapi = any(tensor["name"].startswith("sampling_param_") for tensor in config["input"])
        excludes_input = parameters.flag("exclude_input_in_output")
        if parameters.flag("normalize_log_probs") is not None:
            notes.append(
                (logging.INFO, "Logprobs are the model's own, whatever normalize_log_probs.")
            )
        fields = {
            "excludes_input": is_llmapi if excludes_input is None else excludes_input,
            "accumulates_text": is_llmapi,
            "max_beam_width": parameters.count("max_beam_width"),
        }
    elif kind == "bls":
        fields = {"accumulates_text": bool(parameters.flag("accumulate_tokens"))}
    return Behaviour(is_decoupled=is_decoupled, allows_infer=not is_decoupled, **fields)
