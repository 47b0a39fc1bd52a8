"""The two kinds of model that run in this process: Stoker's, and transformers'."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.api.logprobs import as_logits
from stoker.checkpoint.hub import resolve_model
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, EngineError, ModelError
from stoker.core.extras import needs_extra
from stoker.core.plan import NAN_ERROR, Plan
from stoker.core.request import Request
from stoker.core.scores import Detail, Score
from stoker.engine.loop import Engine
from stoker.ops.fp8 import real_values
from stoker.ops.reference import StepSize
from stoker.worker.blueprint import Blueprint
from stoker.worker.device import choose_device
from stoker.worker.memory import free_bytes
from stoker.worker.startup import load_worker

_PROMPTS_AT_ONCE = 4  # Their logits wait in memory.


class Replay(NamedTuple):
    ids: list[int]  # The prompt, and any tokens generated after it.
    logits: Tensor  # [len(ids) - 1, vocabulary]: row i predicts ids[i + 1]


class StokerSide:
    def __init__(self, config: EngineConfig) -> None:
        self._worker = load_worker(config)
        self._engine = Engine(self._worker, config)
        info = self._worker.info
        self.capacity = info.capacity
        layers = f" with {info.quantization} layers" if info.quantization else ""
        cache = "" if info.kv_cache_dtype == info.dtype else f", {info.kv_cache_dtype} KV cache"
        self.description = f"Stoker on {info.device}, {info.dtype}{layers}{cache}"

    def replay(self, prompts: list[list[int]], max_tokens: int) -> Iterator[Replay]:
        """Through the same loop that serves. Each prompt is continued greedily."""
        longest = max(map(len, prompts)) + max(max_tokens, 1)
        if longest > self.capacity.max_seq_len:
            raise ConfigError(
                f"A window and its continuation take {longest} tokens, but the context is "
                f"{self.capacity.max_seq_len}. Lower --window or --max-tokens."
            )
        for first in range(0, len(prompts), _PROMPTS_AT_ONCE):
            yield from self._replay(prompts[first : first + _PROMPTS_AT_ONCE], max_tokens)

    def logits(self, ids: list[int]) -> Tensor:
        return next(self.replay([ids], 0)).logits

    @torch.inference_mode()
    def stages(self, ids: list[int], given: list[Tensor] | None = None) -> list[Tensor]:
        """The hidden states after the embedding and after each layer, and then the logits.

        With another model's as `given`, each stage starts from that model's stage before.
        """
        runner, count = self._worker.runner, len(ids)
        model, ops = runner.model, runner.ops
        ints = partial(np.array, dtype=np.int32)
        none = ints([])
        plan = Plan(ints([0]), ints([0]), ints([count]), np.zeros(1, bool), ints(ids), none, [])
        # These are another sequence's pages, so the engine must not be used afterwards.
        num_pages = -(-count // self.capacity.page_size)
        for block in model.blocks:
            runner.tables.pages_of(block.attention)[0, :num_pages] = torch.arange(num_pages)

        def next_input() -> Tensor:
            return (given or stages)[len(stages) - 1].to(ops.device, ops.dtype, copy=True)

        with torch.cuda.device(ops.device) if ops.device.type == "cuda" else nullcontext():
            batch = runner.stage(plan, StepSize(count, 1, True)).batch
            stages = [model.embedding(batch).float().cpu()]
            for block in model.blocks:
                delta, state = block.finish(*block.attend(None, next_input(), batch), ops)
                stages.append((state.float() + (0 if delta is None else real_values(delta))).cpu())
            logits = torch.empty(count, runner.logits.shape[1], device=ops.device)
            model.apply_head(ops.add_norm(None, next_input(), model.norm)[0], ops, logits)
        return [*stages, logits.cpu()]

    def close(self) -> None:
        self._engine.close()

    def _replay(self, prompts: list[list[int]], max_tokens: int) -> Iterator[Replay]:
        detail = Detail(has_logits=True)
        self._engine.submit(
            Request(index, ids, max(max_tokens, 1), prompt_detail=detail, output_detail=detail)
            for index, ids in enumerate(prompts)
        )
        of_prompt: list[dict[int, Score]] = [{} for _ in prompts]
        of_output: list[list[Score]] = [[] for _ in prompts]
        outputs: list[list[int]] = [[] for _ in prompts]
        errors: dict[int, str] = {}
        while self._engine.has_work:
            deltas = self._engine.step()
            for index, token in zip(deltas.request_ids, deltas.token_ids, strict=True):
                outputs[index].append(token)
            for run in deltas.scores:
                if run.prompt_position is None:
                    of_output[run.request_id] += run.scores
                else:
                    of_prompt[run.request_id].update(enumerate(run.scores, run.prompt_position))
            errors |= {each.request_id: each.error for each in deltas.finishes if each.error}
        for index, ids in enumerate(prompts):
            replayed = ids + outputs[index][:max_tokens]
            if errors.get(index) == NAN_ERROR:  # A finding, which the stages will then place.
                vocab_size = self._worker.info.vocab_size
                yield Replay(replayed, torch.full((len(replayed) - 1, vocab_size), torch.nan))
                continue
            if index in errors:
                raise EngineError(errors[index])
            scores = [of_prompt[index][i] for i in range(len(ids) - 1)] + of_output[index]
            yield Replay(replayed, as_logits(scores[: len(replayed) - 1]))


def as_reference(config: EngineConfig, model: str) -> EngineConfig:
    """`model` as it is stored, on the same device."""
    is_same = model == config.model
    cache = replace(
        config.kv_cache_config,
        dtype="auto",
        max_tokens=None,
        max_attention_window=None,
        sink_token_length=None,
    )
    return replace(
        config,
        model=model,
        revision=config.revision if is_same else None,
        dtype="auto",
        quantization=None,
        max_seq_len=None,
        enable_chunked_prefill=True,
        kv_cache_config=cache,
        verify_key=None,
        trust_engine=False,
    )


def import_transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        feature = "Comparing with transformers, unlike --reference-backend stoker,"
        raise ConfigError(needs_extra(feature, "verify")) from None
    return transformers


class TransformersSide:
    """In float32, on the GPU if it fits there."""

    def __init__(self, blueprint: Blueprint) -> None:
        config, transformers = blueprint.config, import_transformers()
        transformers.logging.disable_progress_bar()
        folder = resolve_model(config.model, config.revision)
        loader = transformers.AutoModelForCausalLM
        if "vision_config" in blueprint.stored.config:
            loader = transformers.AutoModelForImageTextToText
        try:
            model, loading = loader.from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",  # The default drops Gemma 2's cap on scores.
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # It passes on the errors of every package that it uses.
            cause = " ".join(str(error).split())[:400]
            raise ModelError(f"transformers cannot load {config.model}: {cause}") from None
        if missing := sorted(loading["missing_keys"]):
            raise ModelError(f"{config.model} lacks {missing[0]}, so it cannot be a reference.")
        device = choose_device(config.device)
        if device.type == "cuda" and model.get_memory_footprint() > 0.8 * free_bytes(device):
            device = torch.device("cpu")
        self._model = model.eval().to(device)
        self.description = f"transformers {transformers.__version__} on {device}, float32"

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Tensor:
        return self._forward(ids[:-1])

    @torch.inference_mode()
    def stages(self, ids: list[int], given: list[Tensor]) -> list[Tensor]:
        """As `StokerSide.stages`."""
        modules = self._model.get_decoder().modules()  # An encoder of images has layers too.
        layers = next(module for module in modules if isinstance(module, torch.nn.ModuleList))
        stages: list[Tensor] = []

        def exchange(state: Any) -> Any:
            if isinstance(state, tuple):
                return (exchange(state[0]), *state[1:])
            stages.append(state[0].float().cpu())
            return given[len(stages) - 1][None].to(state)

        hooks: list[Callable[[], None]] = [
            layers[0].register_forward_pre_hook(lambda _, inputs: exchange(inputs)).remove,
            *(x.register_forward_hook(lambda *call: exchange(call[2])).remove for x in layers),
        ]
        try:
            logits = self._forward(ids)
        finally:
            for remove in hooks:
                remove()
        return [*stages, logits]

    def close(self) -> None:
        del self._model

    def _forward(self, ids: list[int]) -> Tensor:
        tokens = torch.tensor([ids], device=self._model.device)
        return self._model(tokens, use_cache=False).logits[0].float().cpu()
