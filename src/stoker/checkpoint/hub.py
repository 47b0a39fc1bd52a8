"""Turning a model's name into a local folder, downloading only the files that are needed.

A model that is already cached is used as it is, with no request to the Hub.
"""

import contextlib
import glob
import json
import os
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from stoker.checkpoint.layout import choose_weight_entry, is_index, weight_files
from stoker.checkpoint.remote import is_remote, mirror
from stoker.core.errors import ModelError

_CONFIG_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
_CURRENT_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
_SMALL_FILES = _CONFIG_FILES + _CURRENT_TEXT_FILES
# The same vocabulary as tokenizer.json, in older forms.
_LEGACY_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
TEXT_FILES = _CURRENT_TEXT_FILES + _LEGACY_TOKENIZER_FILES
_NO_GGUF = "Stoker does not read GGUF."
_MEGATRON_FILES = (
    *("model_config.yaml", "context/model.yaml", "run_config.yaml", "common.pt"),
    "latest_checkpointed_iteration.txt",
)
# Names from before the Hub had owners. Resolving them here keeps one copy in the cache.
_OWNERS = {
    "gpt2": "openai-community",
    "gpt2-medium": "openai-community",
    "gpt2-large": "openai-community",
    "gpt2-xl": "openai-community",
    "distilgpt2": "distilbert",
}


def resolve_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder of `model`, which is a folder or a Hub name.

    With `weights=False`, only the configs, the tokenizer and the chat templates are fetched.
    """
    if is_remote(model := str(model)):
        return mirror(model, weights=weights)
    if folder := _local_folder(model):
        return folder
    repo = f"{_OWNERS[model]}/{model}" if model in _OWNERS else model
    return _resolve_repo(repo, revision, weights)


def resolve_files(name: str, choices: Sequence[str], others: Sequence[str] = ()) -> Path:
    """An adapter's or a draft's folder, with the first of `choices` that it has, and `others`."""
    if is_remote(name):
        return mirror(name)
    if folder := _local_folder(name):
        return folder
    from huggingface_hub import snapshot_download

    try:
        folder = _cached_snapshot(name, None)
        for choice in choices:
            if not folder or not any((folder / each).exists() for each in choices):
                folder = Path(snapshot_download(name, allow_patterns=[choice, *others]))
    except Exception as error:  # As in `_resolve_repo`.
        raise ModelError(_explain(error, name, None)) from None
    assert folder is not None
    return folder


def advice_for(folder: Path) -> str:
    """For a folder that was given as a model, and has no config."""
    word = shlex.quote(str(folder))
    if (folder / "adapter_config.json").is_file():
        return f"It is an adapter: give its base model, and serve it with --lora NAME={word}."
    if any(folder.glob("*/config.pbtxt")):
        return f"It is a Triton repository: use `stoker serve --model-repository {word}`."
    if any(folder.glob("*.gguf")):
        return f"{_NO_GGUF} Give the Hugging Face model that it was made from."
    if any((folder / name).is_file() for name in _MEGATRON_FILES):
        return _import_first(folder)
    return "Give the folder that holds the model."


def _import_first(path: Path) -> str:
    command = f"stoker convert --model-dir {shlex.quote(str(path))} --output-dir FOLDER"
    return f"It is NeMo's or Megatron's, so import it first: `{command}`."


def _local_folder(model: str) -> Path | None:
    """None if it can only be a Hub name."""
    if not model.strip():
        raise ModelError("The model's name is empty. Give a Hub name or a folder.")
    path = Path(model).expanduser()
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise ModelError(f"Cannot read {model}: {error.strerror}.") from None
    if is_folder:
        return path
    if model.endswith(".gguf"):
        raise ModelError(f"{_NO_GGUF} Give the Hugging Face model that {model} was made from.")
    if is_file and path.suffix == ".nemo":
        raise ModelError(f"{model} is an archive. {_import_first(path)}")
    if is_file:
        raise ModelError(f"{model} is a file. Give the folder that holds it and its config.")
    if model.startswith(("/", ".", "~")) or "\\" in model:
        raise ModelError(f"The folder {model} does not exist.")
    return None


def _resolve_repo(repo: str, revision: str | None, weights: bool) -> Path:
    # huggingface_hub takes a few tenths of a second to import, which a folder need not pay.
    from huggingface_hub import errors

    cached = None
    try:
        cached = _cached_snapshot(repo, revision)
        if cached and _is_complete(cached, _recall_listing(cached.name), weights):
            return cached
        return _download(repo, revision, weights)
    except errors.HFValidationError:
        raise ModelError(
            f"{repo!r} is neither a folder nor a Hub name of the form owner/model."
        ) from None
    except ModelError:
        raise
    except Exception as error:  # The Hub's client passes on its transports' own error types.
        # Another library may have cached the model; without the Hub, what is there has to do.
        # With a listing, it is known to lack a file.
        is_foreign = cached and not _recall_listing(cached.name)
        if cached and is_foreign and _is_complete(cached, os.listdir(cached), weights):
            return cached
        raise ModelError(_explain(error, repo, revision)) from None


def _download(repo: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    def fetch(names: list[str]) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))

    siblings = HfApi().model_info(repo, revision=revision, timeout=30).siblings or []
    listing = [file.rfilename for file in siblings]
    names = _small_files(listing)
    if not names:
        raise ModelError(f"{repo} has no config.json, so it is not a transformers model.")
    entry = choose_weight_entry(listing) if weights else None
    if weights and entry is None:
        raise ModelError(
            f"{repo} has no model.safetensors or pytorch_model.bin. "
            "Choose a repository with weights in transformers' format."
        )
    folder = fetch([*names, entry] if entry else names)
    if entry and is_index(entry):
        fetch(weight_files(folder, entry))
    _remember_listing(folder.name, listing)
    return folder


def _small_files(listing: list[str]) -> list[str]:
    patterns = _SMALL_FILES + (() if "tokenizer.json" in listing else _LEGACY_TOKENIZER_FILES)
    return [name for name in listing if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _is_complete(snapshot: Path, listing: list[str], weights: bool) -> bool:
    """Whether a snapshot has every needed file of a repository that holds `listing`."""
    needed = _small_files(listing)
    if weights:
        entry = choose_weight_entry(listing)
        if entry is None or not (snapshot / entry).is_file():
            return False
        needed += weight_files(snapshot, entry)
    return bool(needed) and all((snapshot / name).is_file() for name in needed)


def _listing_path(commit: str) -> Path:
    """A snapshot alone does not show which files it lacks, so each commit's list is kept."""
    from huggingface_hub import cached_assets_path

    return cached_assets_path("stoker", "listings") / f"{commit}.json"


def _recall_listing(commit: str) -> list[str]:
    try:
        return list(json.loads(_listing_path(commit).read_bytes()))
    except (OSError, ValueError):
        return []


def _remember_listing(commit: str, listing: list[str]) -> None:
    with contextlib.suppress(OSError):  # A read-only cache only costs a request next time.
        _listing_path(commit).write_text(json.dumps(listing))


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        name = f"{repo} at revision {revision!r}" if revision else repo
        return (
            f"{name} is not a folder here, nor a model that the Hugging Face Hub will serve. "
            f"Check the spelling; for a private or gated model, {log_in}."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not cached and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Cannot download {repo}: {error}. Set HF_HOME to a writable folder with room."
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{repo} is not cached and the Hugging Face Hub cannot be reached ({cause}). "
        "Check the connection, or give a folder."
    )
