"""An image through each chat route of a real server, with the real clients."""

import openai
import pytest

from stoker import SamplingParams
from tests.support.oracle import start_llm
from tests.support.servers import Router, Server, wait_for
from tests.support.vision import as_url, random_picture, save_vision_model

URL, OTHER_URL = (as_url(random_picture(seed, 75, 50)) for seed in (0, 1))


def asking(url):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def test_every_chat_route_reads_an_image_as_llm_does(byte_llama, tmp_path):
    save_vision_model("qwen2_5_vl", tmp_path, byte_llama)
    with start_llm(tmp_path, tokenizer=tmp_path) as llm:
        wanted, other = llm.chat([asking(URL), asking(OTHER_URL)], SamplingParams(max_tokens=12))
    text, length = wanted.outputs[0].text, len(wanted.prompt_token_ids)
    assert text != other.outputs[0].text

    random_picture(0, 75, 50).save(file := tmp_path / "picture.png")
    allowing = ("--allowed_local_media_path", str(tmp_path))
    flags = ("--dtype", "float32", "--device", "cpu", "--allow-routing", "--max-batch-size", "2")
    with Server(tmp_path, *flags, *allowing, "--max-image-bytes", "1000") as server:
        client, common = server.client(), {"model": str(tmp_path), "max_tokens": 12}
        chat = client.chat.completions.create(
            messages=asking(file.as_uri()), temperature=0, **common
        )
        assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (text, length)

        parts = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": URL}]
        response = client.responses.create(
            model=str(tmp_path),
            input=[{"role": "user", "content": parts}],
            temperature=0,
            max_output_tokens=12,
        )
        assert (response.output_text, response.usage.input_tokens) == (text, length)

        source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
        blocks = [{"type": "text", "text": "See"}, {"type": "image", "source": source}]
        messages, turns = server.anthropic_client().messages, [{"role": "user", "content": blocks}]
        assert (
            messages.create(messages=turns, extra_body={"temperature": 0}, **common).content[0].text
            == text
        )
        assert messages.count_tokens(model=str(tmp_path), messages=turns).input_tokens == length

        with Router([server], *allowing) as router:
            routed = router.client().chat.completions.create(
                messages=asking(file.as_uri()), temperature=0, n=2, **common
            )
        assert [choice.message.content for choice in routed.choices] == [text, text]

        with pytest.raises(openai.BadRequestError, match=r"content\[1\] must be a data URL"):
            client.chat.completions.create(messages=asking(f"{server.url}/health"), **common)

        endless = {**common, "max_tokens": 200, "n": 100, "extra_body": {"ignore_eos": True}}
        body = {"messages": asking(OTHER_URL), **common}
        with client.chat.completions.create(messages=asking(URL), stream=True, **endless):
            with pytest.raises(openai.RateLimitError, match="more than 1,000 bytes") as refusal:
                client.chat.completions.create(**body)
            assert refusal.value.response.headers["Retry-After"] == "1"
        wait_for(lambda: server.fetch("/v1/chat/completions", body)[0] == 200)
