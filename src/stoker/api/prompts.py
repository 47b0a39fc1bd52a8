"""The forms in which Python callers give prompts: text, ids, arrays and dicts, alone or listed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, NamedTuple

from stoker.core.checks import quoted
from stoker.core.errors import RequestError
from stoker.core.sampling import SamplingParams
from stoker.text.images import Attached
from stoker.text.model_text import ModelText

Prompt = str | Sequence[int] | Mapping[str, Any]


def list_prompts(inputs: Any) -> tuple[list[str | Sequence[int]], bool]:
    """The prompts in `inputs`, and whether it was a single one."""
    if hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [plain_prompt(inputs)], True
    items = list(inputs)
    if items and isinstance(items[0], Number):
        return [items], True
    return [item if type(item) is list else plain_prompt(item) for item in items], False


class _Illustrated(NamedTuple):
    prompt: str | Sequence[int]
    images: Attached


def plain_prompt(prompt: Any) -> Any:
    """Text, ids, or one of those with images."""
    if isinstance(prompt, Mapping) and "multi_modal_data" in prompt:
        rest = dict(prompt)
        data = rest.pop("multi_modal_data")
        if not isinstance(data, Mapping) or data.keys() - {"image"}:
            raise RequestError("multi_modal_data must be {'image': [...]}.", "multi_modal_data")
        given = data.get("image", [])
        listed = enumerate(given if isinstance(given, list | tuple) else [given])
        return _Illustrated(plain_prompt(rest), [(x, f"image[{index}]") for index, x in listed])
    if isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):
        (prompt,) = prompt.values()
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, str | list | tuple | range):
        is_message = isinstance(prompt, Mapping) and "role" in prompt
        advice = " Give messages to `chat`." if is_message else ""
        raise RequestError(
            "A prompt must be text, a list of token ids, or a dict of either 'prompt' or "
            f"'prompt_token_ids', not {quoted(prompt)}.{advice}",
            "prompt",
        )
    return prompt


def list_params(params: object, num_prompts: int, adapters: Any = None) -> list[SamplingParams]:
    """One `SamplingParams` for each prompt. `adapters` is one for all, or one for each."""
    listed = _list_params(params, num_prompts)
    if adapters is None:
        return listed
    if not isinstance(adapters, list | tuple):
        adapters = [adapters] * num_prompts
    if len(adapters) != num_prompts:
        message = f"There are {num_prompts} prompts but {len(adapters)} lora_requests."
        raise RequestError(message, "lora_request")
    pairs = list(zip(listed, adapters, strict=True))
    distinct = {(id(each), id(adapter)): (each, adapter) for each, adapter in pairs}
    made = {key: replace(each, lora_request=adapter) for key, (each, adapter) in distinct.items()}
    return [made[id(each), id(adapter)] for each, adapter in pairs]


def _list_params(params: object, num_prompts: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * num_prompts
    if not isinstance(params, list | tuple) or not all(
        isinstance(each, SamplingParams) for each in params
    ):
        raise RequestError(
            f"sampling_params must be a SamplingParams or a list of them, not {quoted(params)}.",
            "sampling_params",
        )
    if len(params) != num_prompts:
        raise RequestError(
            f"There are {num_prompts} prompts but {len(params)} sampling_params. "
            "Give one for all, or one for each.",
            "sampling_params",
        )
    return list(params)


def encode_prompts(
    text: ModelText, prompts: list[Any], params: Sequence[SamplingParams], context: int
) -> list[Sequence[int]]:
    """Each prompt's ids. Texts are encoded together, which uses every core.

    Takes any images out of `prompts`, which leaves each as its result will show it.
    """
    attached = {i: x.images for i, x in enumerate(prompts) if type(x) is _Illustrated}
    for index in attached:
        prompts[index] = prompts[index].prompt
    encoded: list[Any] = list(prompts)
    groups: dict[bool, list[int]] = {}
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str):
            groups.setdefault(params[index].add_special_tokens, []).append(index)
    for add_special_tokens, indexes in groups.items():
        tokenizer = text.require_tokenizer("A text prompt", "prompt")
        texts = [encoded[index] for index in indexes]
        batch = tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
        for index, ids in zip(indexes, batch, strict=True):
            encoded[index] = ids
    for index, images in attached.items():
        encoded[index] = text.with_images(encoded[index], images, context)
    return encoded
