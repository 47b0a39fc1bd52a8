"""How to speculate. The subclasses have TensorRT-LLM's names and arguments."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.core.checks import Checks
from stoker.core.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_DRAFT_TOKENS = 63  # With their root, a tree's nodes are the bits of one integer.

_WITHOUT_MODEL = ("ngram", "lookahead", "external", "mtp")
MODES = (*_WITHOUT_MODEL, "draft_target", "medusa", "eagle", "redrafter")
_SPELLINGS = {
    "lookahead_decoding": "lookahead",
    "draft_tokens_external": "external",
    "explicit_draft_tokens": "redrafter",
    "eagle3": "eagle",
    "drafttarget": "draft_target",
}
# TensorRT-LLM's, which choose among its implementations or loosen its verifier.
IDLE_ARGUMENTS = (
    *("is_keep_all", "is_use_oldest", "eagle3_one_model", "max_non_leaves_per_layer"),
    *("greedy_sampling", "posterior_threshold", "use_mtp_vanilla", "mtp_eagle_one_model"),
    *("use_relaxed_acceptance_for_thinking", "relaxed_topk", "relaxed_delta"),
)

_check = Checks(lambda message, _name: ConfigError(message))
_store = object.__setattr__


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    mode: str = "auto"  # One of MODES, or whatever kind `draft_model` is.
    draft_model: str | None = None
    max_draft_len: int | None = None  # A draft's depth. Chosen by the mode when unset.
    max_ngram_size: int = 4
    shares_outputs: bool = True  # N-grams may come from other requests' outputs.
    tree_width: int = 1  # How many tokens are tried at each depth.
    tree_paths: tuple[tuple[int, ...], ...] = ()  # If any, the only ranks that are tried.
    max_tree_size: int | None = None

    def __post_init__(self) -> None:
        mode = str(self.mode).lower()
        mode = _check.choice(
            "The mode of speculation", _SPELLINGS.get(mode, mode), ("auto", *MODES)
        )
        _store(self, "mode", mode)
        if isinstance(self.draft_model, os.PathLike):
            _store(self, "draft_model", os.fspath(self.draft_model))
        if self.mode in _WITHOUT_MODEL and self.draft_model is not None:
            raise ConfigError(f"The mode {self.mode} has no use for a draft model. Leave it out.")
        if self.mode == "auto" and self.draft_model is None:
            raise ConfigError("Speculation needs a --speculative-decoding-mode or a --draft-model.")
        if self.mode not in _WITHOUT_MODEL and self.draft_model is None:
            raise ConfigError(f"The mode {self.mode} needs a --draft-model.")
        if self.mode not in _WITHOUT_MODEL and not isinstance(self.draft_model, str):
            raise _check.refuse("draft_model", "a Hugging Face name or a folder", self.draft_model)
        for name in ("max_draft_len", "max_ngram_size", "tree_width", "max_tree_size"):
            if (value := getattr(self, name)) is not None:
                _store(self, name, _check.integer(name, value, 1, MAX_DRAFT_TOKENS))
        _check.flag("shares_outputs", self.shares_outputs)
        _store(self, "tree_paths", _checked_paths(self.tree_paths))


def _checked_paths(paths: Any) -> tuple[tuple[int, ...], ...]:
    is_nested = isinstance(paths, list | tuple) and all(isinstance(p, list | tuple) for p in paths)
    if not is_nested or len(paths) > MAX_DRAFT_TOKENS:
        raise _check.refuse("A tree's choices", f"up to {MAX_DRAFT_TOKENS} lists of ranks", paths)
    checked = {tuple(_check.integer("A rank", rank, 0, 63) for rank in path) for path in paths}
    for path in checked:
        if not path or (len(path) > 1 and path[:-1] not in checked):
            raise ConfigError(f"A tree's choices have {list(path)}, but not its parent.")
    return tuple(sorted(checked))


Paths = Sequence[Sequence[int]]


def _pass_over(others: dict[str, Any]) -> None:
    for name in others:
        if name not in IDLE_ARGUMENTS:
            raise TypeError(f"This config of speculation has no argument {name!r}.")
    if others:
        logger.info("No difference from %s: drafts are verified exactly.", ", ".join(others))


def _draft_model(folder: Any, others: dict[str, Any]) -> Any:
    """TensorRT-LLM's releases have two names for it."""
    other = others.pop("speculative_model", None)
    if folder is not None and other is not None:
        raise ConfigError("speculative_model and speculative_model_dir are one setting. Give one.")
    _pass_over(others)
    return other if folder is None else folder


class NGramDecodingConfig(SpeculativeConfig):
    def __init__(
        self,
        *,
        max_draft_len: int | None = None,
        max_matching_ngram_size: int = 4,
        is_public_pool: bool = True,
        **others: Any,
    ) -> None:
        _pass_over(others)
        super().__init__(
            mode="ngram",
            max_draft_len=max_draft_len,
            max_ngram_size=max_matching_ngram_size,
            shares_outputs=is_public_pool,
        )


class LookaheadDecodingConfig(SpeculativeConfig):
    def __init__(
        self,
        *,
        max_window_size: int = 4,
        max_ngram_size: int = 3,
        max_verification_set_size: int = 4,
    ) -> None:
        super().__init__(
            mode="lookahead",
            max_draft_len=max_window_size,
            max_ngram_size=max_ngram_size,
            tree_width=max_verification_set_size,
        )


class DraftTargetDecodingConfig(SpeculativeConfig):
    def __init__(
        self, *, speculative_model_dir: Any = None, max_draft_len: int | None = None, **others: Any
    ) -> None:
        draft_model = _draft_model(speculative_model_dir, others)
        super().__init__(mode="draft_target", draft_model=draft_model, max_draft_len=max_draft_len)


class MedusaDecodingConfig(SpeculativeConfig):
    def __init__(
        self,
        *,
        speculative_model_dir: Any = None,
        max_draft_len: int | None = None,
        num_medusa_heads: int | None = None,
        medusa_choices: Paths | None = None,
        **others: Any,
    ) -> None:
        """Here `max_draft_len` counts a tree's nodes, as it does in TensorRT-LLM."""
        super().__init__(
            mode="medusa",
            draft_model=_draft_model(speculative_model_dir, others),
            max_draft_len=num_medusa_heads,
            max_tree_size=max_draft_len,
            tree_width=4,
            tree_paths=medusa_choices or (),  # type: ignore[arg-type]
        )


class EagleDecodingConfig(SpeculativeConfig):
    def __init__(
        self,
        *,
        speculative_model_dir: Any = None,
        max_draft_len: int | None = None,
        eagle_choices: Paths | None = None,
        use_dynamic_tree: bool = False,
        dynamic_tree_max_topK: int = 4,
        max_total_draft_tokens: int | None = None,
        num_eagle_layers: int | None = None,
        **others: Any,
    ) -> None:
        """Beside `num_eagle_layers`, which is the depth, `max_draft_len` counts a tree's nodes."""
        if num_eagle_layers is not None:
            max_total_draft_tokens = max_total_draft_tokens or max_draft_len
            max_draft_len = num_eagle_layers
        super().__init__(
            mode="eagle",
            draft_model=_draft_model(speculative_model_dir, others),
            max_draft_len=max_draft_len,
            max_tree_size=max_total_draft_tokens,
            tree_width=dynamic_tree_max_topK if use_dynamic_tree else 1,
            tree_paths=eagle_choices or (),  # type: ignore[arg-type]
        )


class Eagle3DecodingConfig(EagleDecodingConfig):
    pass


class MTPDecodingConfig(SpeculativeConfig):
    def __init__(
        self, *, num_nextn_predict_layers: int = 1, max_draft_len: int | None = None, **others: Any
    ) -> None:
        _pass_over(others)
        depth = num_nextn_predict_layers if max_draft_len is None else max_draft_len
        super().__init__(mode="mtp", max_draft_len=depth)
