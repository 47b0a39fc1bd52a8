"""`ModelRunner`: TensorRT-LLM's interface of token tensors in and padded tensors out."""

import dataclasses
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from stoker.api.llm import LLM
from stoker.api.outputs import CompletionOutput, RequestOutput
from stoker.api.prompts import list_params
from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.core.errors import ConfigError, RequestError
from stoker.core.lora import LoRARequest
from stoker.core.sampling import SamplingParams
from stoker.engine.ranks.launchers import find_launch, layout_of

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_CACHE_OPTIONS = {
    "kv_cache_free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "kv_cache_enable_block_reuse": "enable_block_reuse",
    "max_tokens_in_paged_kv_cache": "max_tokens",
}
_IDLE_OPTIONS = ("max_input_len", "max_output_len", "max_beam_width", "lora_ckpt_source")
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "num_return_sequences": "n",
    "output_generation_logits": "return_generation_logits",
    "gather_generation_logits": "return_generation_logits",
    "gather_context_logits": "return_context_logits",
    "output_cum_log_probs": "output_log_probs",
}
_OUTPUT_OPTIONS = ("return_dict", "output_sequence_lengths", "output_log_probs", "num_beams")
# Its `SamplingConfig` holds 0 or None for a feature that is off, but for this one.
_OFF = {"top_p_decay": 1}
_WORD_LISTS = ("bad_words_list", "stop_words_list")  # For each prompt, runs of token ids.
_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}


class ModelRunner:
    """Runs an engine, or any model that `LLM` does. `docs/engines.md` describes every argument."""

    def __init__(self, llm: LLM, adapter_folders: Sequence[str | Path] = ()) -> None:
        self._adapters: dict[str | None, LoRARequest | None] = {None: None, "-1": None}
        for uid, folder in enumerate(adapter_folders):
            self._adapters[str(uid)] = LoRARequest(str(uid), uid, str(folder))
        self._llm = llm

    @classmethod
    def from_dir(
        cls,
        engine_dir: str | Path,
        *,
        lora_dir: str | Path | Sequence[str | Path] | None = None,
        rank: int = 0,
        **options: Any,
    ) -> Self:
        """`options` are `LLM`'s, and TensorRT-LLM's for the KV cache."""
        folders = [lora_dir] if isinstance(lora_dir, str | Path) else lora_dir or ()
        if folders:
            options["enable_lora"] = True
        config = EngineConfig(model=engine_dir)  # type: ignore[arg-type]
        if rank != 0 and rank not in find_launch(config, layout_of(config)).ranks[:1]:
            raise ConfigError(f"rank must be 0, not {rank!r}: this process starts the others.")
        options = {name: value for name, value in options.items() if value is not None}
        if idle := [name for name in _IDLE_OPTIONS if options.pop(name, None) is not None]:
            logger.info("No difference from %s: engines fix no such limit.", ", ".join(idle))
        cache = {ours: options.pop(key) for key, ours in _CACHE_OPTIONS.items() if key in options}
        if options.get("debug_mode") is False:
            del options["debug_mode"]
        if unknown := options.keys() - inspect.signature(LLM).parameters.keys():
            raise ConfigError(f"ModelRunner.from_dir has no option {min(unknown)}.")
        base = options.pop("kv_cache_config", KvCacheConfig())
        options["kv_cache_config"] = dataclasses.replace(base, **cache)
        options.setdefault("skip_tokenizer_init", "tokenizer" not in options)
        return cls(LLM(engine_dir, **options), folders)

    @property
    def vocab_size(self) -> int:
        return self._llm.info.vocab_size

    @property
    def max_sequence_length(self) -> int:
        return self._llm.info.capacity.max_seq_len

    def generate(
        self,
        batch_input_ids: "Sequence[Tensor | Sequence[int]] | Tensor",
        sampling_config: object = None,
        *,
        lora_uids: Sequence[str | None] | None = None,
        streaming: bool = False,
        **overrides: Any,
    ) -> Any:
        """[batch, sequences, length] ids on the CPU: each prompt, its output, and then padding.

        With `return_dict`, a dictionary. With `streaming`, an iterator of either as they grow.
        """
        if not set(lora_uids or ()) <= self._adapters.keys():
            raise RequestError('lora_uids are "-1", or places in lora_dir from "0".', "lora_uids")
        options = _options_of(sampling_config) | overrides
        options = {_RENAMED.get(name, name): x for name, x in options.items() if _is_set(x)}
        shape = {name: options.pop(name, None) for name in _OUTPUT_OPTIONS}
        prompts = [x.reshape(-1).tolist() if hasattr(x, "reshape") else x for x in batch_input_ids]
        if not prompts:
            raise RequestError("batch_input_ids is empty.", "batch_input_ids")
        params = [_params(options, shape, index, len(prompts)) for index in range(len(prompts))]
        params = list_params(
            params, len(params), lora_uids and [self._adapters[x] for x in lora_uids]
        )

        def present(results: list[RequestOutput]) -> Any:
            outputs = _as_tensors(results, params[0], self._llm.info.vocab_size)
            return outputs if shape["return_dict"] else outputs["output_ids"]

        if not streaming:
            return present(self._llm.generate(list(map(list, prompts)), params, use_tqdm=False))
        return map(present, self._stream(prompts, params))

    def shutdown(self) -> None:
        self._llm.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _stream(
        self, prompts: list[Any], params: list[SamplingParams]
    ) -> Iterator[list[RequestOutput]]:
        results: list[RequestOutput] = []
        try:
            for prompt, wanted in zip(prompts, params, strict=True):
                results.append(self._llm.generate_async(list(prompt), wanted, streaming=True))
            streams = list(map(iter, results))
            while streams := [stream for stream in streams if next(stream, None) is not None]:
                yield results
        finally:
            for result in results:
                result.abort()


def _is_set(value: object) -> bool:
    """False does not count, since two spellings of one wish may come together."""
    return value is not None and value is not False


def _options_of(config: Any) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if dataclasses.is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return dict(vars(config))


def _params(
    options: dict[str, Any], shape: dict[str, Any], index: int, batch_size: int
) -> SamplingParams:
    """For one of the batch's prompts."""
    for name, value in options.items():
        is_off = isinstance(value, int | float) and value == _OFF.get(name, 0)
        if name not in _FIELDS and name not in _WORD_LISTS and not is_off:
            raise RequestError(f"ModelRunner.generate has no option {name}.", name)
    known = {name: value for name, value in options.items() if name in _FIELDS}
    for name in options.keys() & _WORD_LISTS:
        if not isinstance(options[name], list | tuple) or len(options[name]) != batch_size:
            raise RequestError(f"{name} must hold a list of words for each prompt.", name)
        words = options[name][index]
        if name == "bad_words_list":
            known["bad_token_ids"] = words
        elif all(isinstance(word, list | tuple) and len(word) == 1 for word in words):
            known["stop_token_ids"] = [word[0] for word in words]
        else:
            raise RequestError(f"Each word in {name} must be a list of one token id.", name)
    if shape["output_log_probs"]:
        known.setdefault("logprobs", 0)
    if (width := shape["num_beams"] or 1) > 1:
        known = {"n": width} | known | {"best_of": width, "use_beam_search": True}
        known = {name: x for name, x in known.items() if name not in ("top_k", "top_p")}
    else:
        known = {k: x for k, x in known.items() if k not in ("length_penalty", "early_stopping")}
        # As in TensorRT-LLM: 0 turns top-p off, and with neither filter decoding is greedy.
        known["top_p"] = known.get("top_p") or None
        known["top_k"] = known.get("top_k") or (None if known["top_p"] else 1)
    known.setdefault("max_tokens", 1)
    known.setdefault("detokenize", False)
    return SamplingParams(**known)


def _as_tensors(
    results: list[RequestOutput], params: SamplingParams, vocab_size: int
) -> dict[str, Any]:
    import torch

    def padded(get: Any, fill: float, dtype: torch.dtype, *inner: int) -> "Tensor":
        rows = [[get(result, output) for output in result.outputs] for result in results]
        longest = max(len(row) for each in rows for row in each)
        table = torch.full((len(rows), len(rows[0]), longest, *inner), fill, dtype=dtype)
        for each, lines in zip(rows, table, strict=True):
            for row, line in zip(each, lines, strict=True):
                if len(row):
                    line[: len(row)] = torch.as_tensor(row)
        return table

    def ids(result: RequestOutput, output: CompletionOutput) -> list[int]:
        generated = list(output.token_ids)
        ended = output.finish_reason == "stop" and output.stop_reason is None
        return result.prompt_token_ids + (generated[:-1] if ended else generated)

    def logprobs(_: RequestOutput, output: CompletionOutput) -> list[float]:
        pairs = zip(output.token_ids, output.logprobs or (), strict=False)
        return [place[token].logprob for token, place in pairs]

    fill = next((x for x in (params.end_id, params.pad_id) if x is not None and x >= 0), -1)
    lengths = [[len(ids(result, output)) for output in result.outputs] for result in results]
    outputs: dict[str, Any] = {
        "output_ids": padded(ids, fill, torch.int32),
        "sequence_lengths": torch.tensor(lengths, dtype=torch.int32),
    }
    if params.logprobs is not None:
        outputs["log_probs"] = padded(logprobs, 0, torch.float32)
        outputs["cum_log_probs"] = outputs["log_probs"].sum(2)
    if params.return_context_logits:
        outputs["context_logits"] = [result.context_logits for result in results]
    if params.return_generation_logits:
        outputs["generation_logits"] = padded(
            lambda _, output: output.generation_logits, 0, torch.float32, vocab_size
        )
    return outputs
