"""`LLM`: a model in the caller's own process, with the loop on a thread."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Self, overload

from stoker.api.choices import make_choices
from stoker.api.generation import Dispatcher, Generation
from stoker.api.outputs import RequestOutput
from stoker.api.prompts import Prompt, encode_prompts, list_params, list_prompts, plain_prompt
from stoker.api.tokenizer import LlmTokenizer
from stoker.api.translator import Translator
from stoker.api.waiting import Batch
from stoker.checkpoint.manifest import open_engine
from stoker.core.config import EngineConfig, KvCacheConfig, SchedulerConfig
from stoker.core.errors import ConfigError, EngineError
from stoker.core.logs import show_logs
from stoker.core.lora import LoraConfig, LoRARequest
from stoker.core.sampling import SamplingParams
from stoker.core.speculative import SpeculativeConfig
from stoker.core.status import EngineInfo, EngineStats
from stoker.engine.loop import Engine
from stoker.engine.thread import EngineThread
from stoker.text.chat_template import read_custom_template
from stoker.text.model_text import ModelText, TextSource

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Loads `model`, a Hugging Face name or a folder. Any thread may call any method.

    Limits left unset are chosen by model and device. `docs/python.md` describes every argument.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        tokenizer: str | Path | None = None,
        skip_tokenizer_init: bool = False,
        chat_template: str | Path | None = None,
        trust_remote_code: bool = False,
        revision: str | None = None,
        load_format: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        device: str = "auto",
        max_batch_size: int | None = None,
        max_num_tokens: int | None = None,
        max_seq_len: int | None = None,
        max_memory_bytes: int | None = None,
        enable_chunked_prefill: bool = True,
        enable_cuda_graphs: bool = True,
        disable_overlap_scheduler: bool = False,
        kv_cache_config: KvCacheConfig | None = None,
        scheduler_config: SchedulerConfig | None = None,
        speculative_config: SpeculativeConfig | None = None,
        enable_lora: bool = False,
        lora_config: LoraConfig | None = None,
        verify_key: str | Path | None = None,
        trust_engine: bool = False,
        tensor_parallel_size: int | None = None,
        pipeline_parallel_size: int | None = None,
        moe_expert_parallel_size: int | None = None,
        moe_tensor_parallel_size: int | None = None,
        enable_attention_dp: bool = False,
        world_size: int | None = None,
        gpu_device_ids: Sequence[int] | None = None,
        leader_address: str | None = None,
        rank_timeout_seconds: float = EngineConfig.rank_timeout_seconds,
        allowed_media_domains: Sequence[str] = (),
        allowed_local_media_path: str | Path | None = None,
        backend: str | None = None,
        guided_decoding_backend: str | None = None,
        max_beam_width: int | None = None,
    ) -> None:
        show_logs()
        config = EngineConfig(
            model=model,  # type: ignore[arg-type]
            revision=revision,
            load_format=load_format,
            dtype=dtype,
            quantization=quantization,
            device=device,
            max_batch_size=max_batch_size,
            max_num_tokens=max_num_tokens,
            max_seq_len=max_seq_len,
            max_memory_bytes=max_memory_bytes,
            enable_chunked_prefill=enable_chunked_prefill,
            enable_cuda_graphs=enable_cuda_graphs,
            disable_overlap_scheduler=disable_overlap_scheduler,
            kv_cache_config=KvCacheConfig() if kv_cache_config is None else kv_cache_config,
            scheduler_config=SchedulerConfig() if scheduler_config is None else scheduler_config,
            speculative_config=speculative_config,
            lora_config=LoraConfig() if enable_lora and lora_config is None else lora_config,
            verify_key=verify_key,  # type: ignore[arg-type]
            trust_engine=trust_engine,
            tensor_parallel_size=tensor_parallel_size,
            pipeline_parallel_size=pipeline_parallel_size,
            moe_expert_parallel_size=moe_expert_parallel_size,
            moe_tensor_parallel_size=moe_tensor_parallel_size,
            enable_attention_dp=enable_attention_dp,
            world_size=world_size,
            gpu_device_ids=gpu_device_ids,  # type: ignore[arg-type]
            leader_address=leader_address,
            rank_timeout_seconds=rank_timeout_seconds,
            allowed_media_domains=allowed_media_domains,
            allowed_local_media_path=allowed_local_media_path,  # type: ignore[arg-type]
        )
        open_engine(config.model, config.verify_key)  # Before its chat template is read.
        if skip_tokenizer_init and (tokenizer is not None or chat_template is not None):
            raise ConfigError("skip_tokenizer_init leaves no use for tokenizer or chat_template.")
        if trust_remote_code:
            logger.info("trust_remote_code makes no difference: a model's own code is never run.")
        if backend or guided_decoding_backend or max_beam_width:
            logger.info(
                "backend, guided_decoding_backend and max_beam_width make no difference: there is "
                "one runtime, and any request may have a grammar or beams."
            )
        source = TextSource.resolve(
            config.model,
            revision,
            tokenizer=tokenizer,
            skip_tokenizer=skip_tokenizer_init,
            chat_template=None if chat_template is None else read_custom_template(chat_template),
            media=config.media_access,
        )
        self._text = ModelText(source)

        from stoker.engine.startup import start_engine  # Slow, so after every quick check.

        engine = start_engine(config)
        self._info = engine.info
        self._translator = Translator(self._text, config, engine.info)
        self._host = _Host(engine)
        self._finalizer = weakref.finalize(self, self._host.close)

    @property
    def info(self) -> EngineInfo:
        """The device, the memory split and the limits that were chosen at start-up."""
        return self._info

    @property
    def tokenizer(self) -> LlmTokenizer | None:
        """None with `skip_tokenizer_init`."""
        return LlmTokenizer(self._text) if self._text.tokenizer else None

    @property
    def has_chat_template(self) -> bool:
        return self._text.templates.has_default

    def stats(self) -> EngineStats:
        """The scheduler's gauges now, and its counts since start-up."""
        return self._host.stats()

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        inputs: Prompt,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        inputs: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> RequestOutput | list[RequestOutput]:
        """Continues one prompt or a list of them, and returns one result or a list in order.

        A prompt is text or token ids. If one is invalid, none runs. Ctrl-C cancels them all.
        """
        arrival_time = perf_counter()
        prompts, is_single = list_prompts(inputs)
        params = list_params(sampling_params, len(prompts), lora_request)
        prompt_ids = encode_prompts(self._text, prompts, params, self._info.capacity.max_seq_len)
        results = self._run(prompts, prompt_ids, params, arrival_time, use_tqdm)
        return results[0] if is_single else results

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        lora_request: LoRARequest | None = None,
    ) -> RequestOutput:
        """Starts one prompt and returns at once. Wait with `result` or `aresult`, or iterate."""
        arrival_time = perf_counter()
        prompts = [plain_prompt(inputs)]
        params = list_params(sampling_params, 1, lora_request)
        (prompt_ids,) = encode_prompts(self._text, prompts, params, self._info.capacity.max_seq_len)
        return self._start(prompts[0], prompt_ids, params[0], arrival_time, streaming)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Like `generate`, for one conversation in OpenAI's form or a list of conversations."""
        arrival_time = perf_counter()
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        is_single = not (is_list and isinstance(messages[0], list | tuple))
        encoded = [
            self._text.encode_chat(
                conversation,
                self._info.capacity.max_seq_len,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
            )
            for conversation in ([messages] if is_single else messages)
        ]
        prompts, prompt_ids = zip(*encoded, strict=True)
        params = list_params(sampling_params, len(prompts), lora_request)
        results = self._run(prompts, prompt_ids, params, arrival_time, use_tqdm)
        return results[0] if is_single else results

    def chat_async(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        streaming: bool = False,
        lora_request: LoRARequest | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> RequestOutput:
        """Like `generate_async`, for one conversation."""
        arrival_time = perf_counter()
        (params,) = list_params(sampling_params, 1, lora_request)
        prompt, prompt_ids = self._text.encode_chat(
            messages,
            self._info.capacity.max_seq_len,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs,
        )
        return self._start(prompt, prompt_ids, params, arrival_time, streaming)

    def shutdown(self) -> None:
        """Cancels open requests, stops the engine and frees its memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _start(
        self,
        prompt: str | Sequence[int],
        prompt_ids: Sequence[int],
        params: SamplingParams,
        arrival_time: float,
        streaming: bool,
    ) -> RequestOutput:
        (requests,) = self._translator.translate([prompt_ids], [params])
        choices = make_choices(
            requests, params, self._text.tokenizer, arrival_time=arrival_time, streaming=streaming
        )
        result = self._result(choices, prompt)
        self._host.submit(choices[0].running)
        return result

    def _run(
        self,
        prompts: Sequence[str | Sequence[int]],
        prompt_ids: Sequence[Sequence[int]],
        params: Sequence[SamplingParams],
        arrival_time: float,
        show_progress: bool,
    ) -> list[RequestOutput]:
        if not prompts:
            return []
        tokenizer = self._text.tokenizer
        with _collector_paused():
            groups = self._translator.translate(prompt_ids, params)
            choices = [
                make_choices(group, wanted, tokenizer, arrival_time=arrival_time, streaming=False)
                for group, wanted in zip(groups, params, strict=True)
            ]
            results = list(map(self._result, choices, prompts))
            generations = [generation for each in choices for generation in each]
            running = [generation for each in choices for generation in each[0].running]
        batch = Batch(generations)
        try:
            self._host.submit(running)
            batch.wait(show_progress=show_progress)
        except BaseException:
            self._host.cancel([each.request.id for each in running if not each.done])
            raise
        for generation in generations:
            generation.raise_if_failed()
        return results

    def _result(self, choices: Sequence[Generation], prompt: str | Sequence[int]) -> RequestOutput:
        text = prompt if isinstance(prompt, str) else None
        return RequestOutput(choices, text, self._host.cancel)


class _Host:
    """The running engine. It holds no reference to its `LLM`, so dropping that shuts it down."""

    def __init__(self, engine: Engine) -> None:
        self.dispatcher = Dispatcher(self.cancel)
        self._thread: EngineThread | None = EngineThread(
            engine, self.dispatcher.deliver, self._on_failure
        )

    def submit(self, generations: Sequence[Generation]) -> None:
        self.dispatcher.add(generations)
        self._running_thread().submit([generation.request for generation in generations])

    def cancel(self, request_ids: list[int]) -> None:
        if (thread := self._thread) is not None:
            thread.cancel(request_ids)

    def stats(self) -> EngineStats:
        return self._running_thread().stats()

    def close(self) -> None:
        # Results outlive their LLM, and must not keep its weights alive through this object.
        thread, self._thread = self._thread, None
        try:
            if thread is not None:
                thread.close()
        finally:
            self.dispatcher.fail(_shut_down_error())

    def _running_thread(self) -> EngineThread:
        if (thread := self._thread) is None:
            raise _shut_down_error()
        return thread

    def _on_failure(self, cause: BaseException) -> None:
        error = EngineError(f"The engine failed: {str(cause) or type(cause).__name__}")
        error.__cause__ = cause
        self.dispatcher.fail(error)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """While a large batch is built, the collector would walk every prompt's ids again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _shut_down_error() -> EngineError:
    return EngineError("This LLM has been shut down. Keep it open while it is in use.")
