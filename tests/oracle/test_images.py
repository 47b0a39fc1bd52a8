"""Tiny LLaVA and Qwen2.5-VL models against transformers' processors and logits."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from PIL import Image

from stoker import NGramDecodingConfig, SamplingParams
from stoker.core.errors import PromptTooLongError, RequestError
from stoker.core.layout import Layout
from stoker.core.plan import Plan
from stoker.core.request import Request
from stoker.parallel.share import RankShare
from stoker.text import media, pictures
from stoker.text.images import read_image_reader
from stoker.worker.startup import load_worker
from tests.support.commands import BRIEF_CALIBRATION, stoker
from tests.support.oracle import start_llm
from tests.support.ranks import on_cpu, on_each_rank
from tests.support.vision import IMAGE_ID, MARKERS, as_url, random_picture, save_vision_model

PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, return_generation_logits=True)
WIDE, TALL, OTHER = random_picture(0, 75, 50), random_picture(1, 33, 61), random_picture(2, 75, 50)


@pytest.fixture(scope="module", params=["llava", "qwen2_5_vl"])
def model(request, byte_llama, tmp_path_factory):
    return save_vision_model(request.param, tmp_path_factory.mktemp("vision"), byte_llama)


def start(folder, **settings):
    return start_llm(folder, tokenizer=folder, page_size=4, max_num_tokens=7, **settings)


def prompt_of(*images):
    ids = [*range(10, 19), *[token for _ in images for token in (IMAGE_ID, 30, 31)], 40, 41]
    return {"prompt_token_ids": ids, "multi_modal_data": {"image": list(images)}}


def assert_as_transformers(model, result, images):
    output = list(result.outputs[0].token_ids)
    expected = model.logits([*result.prompt_token_ids, *output[:-1]], images)[-len(output) :]
    torch.testing.assert_close(
        torch.as_tensor(result.outputs[0].generation_logits), expected, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("drafts", [None, NGramDecodingConfig(max_matching_ngram_size=1)])
def test_images_in_chunks_beside_text_give_transformers_logits(model, drafts, free_drafts):
    cases = [[WIDE, TALL], [], [TALL]]
    with start(model.folder, speculative_config=drafts) as llm:
        results = llm.generate([prompt_of(*each) for each in cases], PARAMS, use_tqdm=False)
    for result, images in zip(results, cases, strict=True):
        assert_as_transformers(model, result, images)


def test_pages_are_shared_only_up_to_a_different_image_and_each_is_encoded_once(model, monkeypatch):
    with start(model.folder) as llm:
        encoded = model.count_encodings(monkeypatch)
        first, other, again = (
            llm.generate(prompt_of(x), PARAMS, use_tqdm=False) for x in (WIDE, OTHER, WIDE)
        )
        moved = prompt_of(WIDE)
        moved["prompt_token_ids"].insert(0, 5)
        assert_as_transformers(model, llm.generate(moved, PARAMS, use_tqdm=False), [WIDE])
    assert first.prompt_token_ids == other.prompt_token_ids and len(encoded) == 2
    assert (other.cached_tokens, again.cached_tokens) == (
        8,
        (len(first.prompt_token_ids) - 1) // 4 * 4,
    )
    for result, image in [(first, WIDE), (other, OTHER), (again, WIDE)]:
        assert_as_transformers(model, result, [image])


def test_chat_beams_and_engines_see_the_image(model, tmp_path):
    parts = [
        {"type": "image_url", "image_url": {"url": as_url(WIDE)}},
        {"type": "text", "text": "Why?"},
    ]
    stoker(
        "build", "--model_dir", model.folder, "--output_dir", tmp_path / "engine", "--device", "cpu"
    )
    with start(tmp_path / "engine") as llm:
        result = llm.chat([{"role": "user", "content": parts}], PARAMS, use_tqdm=False)
        beams = SamplingParams(
            max_tokens=4, best_of=2, use_beam_search=True, logprobs=0, ignore_eos=True
        )
        best = llm.generate(prompt_of(TALL), beams, use_tqdm=False)
    assert result.prompt == f"USER: {MARKERS[model.kind]}Why? ASSISTANT:"
    assert_as_transformers(model, result, [WIDE])
    tokens = list(best.outputs[0].token_ids)
    logprobs = model.logits([*best.prompt_token_ids, *tokens[:-1]], [TALL])[-4:].log_softmax(1)
    assert best.outputs[0].cumulative_logprob == pytest.approx(
        logprobs[range(4), tokens].sum().item(), abs=5e-3
    )


def test_a_quantized_copy_keeps_its_encoder(model, tmp_path):
    flags = ("--output_dir", tmp_path / "out", "--qformat", "int8_wo", "--kv_cache_dtype", "int8")
    stoker("quantize", "--model_dir", model.folder, *flags, "--device", "cpu", *BRIEF_CALIBRATION)
    with start(tmp_path / "out") as llm:
        result = llm.generate(prompt_of(WIDE), replace(PARAMS, max_tokens=1), use_tqdm=False)
    logits = torch.as_tensor(result.outputs[0].generation_logits)[0]
    right, wrong = (model.logits(result.prompt_token_ids, [x])[-1] for x in (WIDE, OTHER))
    assert torch.dist(logits, right) < torch.dist(logits, wrong) / 2


def test_an_image_passes_through_two_stages_of_two_ranks(model):
    config = on_cpu(model.folder, tensor_parallel_size=2, pipeline_parallel_size=2)
    prompt = read_image_reader(model.folder).attach([5, IMAGE_ID, 6], [(TALL, "image")], 64)
    ids, lengths = np.array(prompt, np.int32), np.array([len(prompt)], np.int32)
    plan = Plan(0 * lengths, 0 * lengths, lengths, lengths > 0, ids, np.zeros((1, 3), np.int32))
    plan.admitted = [(0, Request(0, list(prompt), images=prompt.images))]

    def work(mesh):
        worker = load_worker(config, share=RankShare(mesh))
        worker.launch(plan)
        return worker.runner.logits[0]

    logits = on_each_rank(Layout(2, 2), work)[0]
    torch.testing.assert_close(logits, model.logits(prompt, [TALL])[-1], atol=2e-3, rtol=0)


def test_another_servers_images_must_fit_their_prompt(model):
    reader = read_image_reader(model.folder)
    prompt = reader.attach([5, IMAGE_ID, 6], [(TALL, "image")], 64)
    reader.check(prompt.images, len(prompt))
    (image,) = prompt.images
    for changes in [{"start": 3}, {"num_tokens": 1}, {"pixels": bytes(len(image.pixels))}]:
        with pytest.raises(RequestError, match="not prepared for this model"):
            reader.check([structs.replace(image, **changes)], len(prompt))


def encoded_as(kind, size=(8, 8)):
    Image.fromarray(np.zeros(size, np.uint8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_bad_images_are_refused_by_name(model, monkeypatch):
    monkeypatch.setattr(media, "MAX_FILE_BYTES", 2**14)
    monkeypatch.setattr(pictures, "MAX_IMAGE_PIXELS", 5000)
    cases = {
        "must be a data URL": (model.folder / "config.json").as_uri(),
        "not in valid base64": "data:image/png;base64,???",
        "is not a whole PNG": base64.b64decode(as_url(WIDE).partition(",")[2])[:200],
        "not a whole PNG, JPEG": encoded_as("TIFF"),
        "is larger than": bytes(2**14 + 1),
        "from 1 to 5,000 pixels": encoded_as("PNG", (100, 51)),
        "200 times as long": encoded_as("PNG", (1, 201)),
    }
    with start(model.folder, max_seq_len=64) as llm:
        for message, source in cases.items():
            with pytest.raises(RequestError, match=message):
                llm.generate(prompt_of(source))
        with pytest.raises(RequestError, match=r"1 images, but .* 0 times"):
            llm.generate(prompt_of(WIDE) | {"prompt_token_ids": [1, 2]})
        with pytest.raises(PromptTooLongError, match="fewer or smaller images"):
            llm.generate(prompt_of(*[WIDE] * 9))
        with pytest.raises(RequestError, match="truncate_prompt_tokens"):
            llm.generate(prompt_of(WIDE), SamplingParams(truncate_prompt_tokens=5))


def test_a_text_model_refuses_images(tiny_llama):
    with start_llm(tiny_llama) as llm, pytest.raises(RequestError, match="reads only text"):
        llm.generate(prompt_of(WIDE))
