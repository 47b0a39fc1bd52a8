"""Tiny random vision-language models, with transformers' image processors."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from stoker.models.llava import Clip
from stoker.models.qwen_vl import QwenEncoder
from tests.support.families import COMMON, SHAPE

IMAGE_ID = 256
MARKERS = {"llava": "<image>\n", "qwen2_5_vl": "<start><image><end>"}
# LLaVA's own template reads only lists of parts, and Qwen's also reads strings.
_CONTENT = {
    "llava": "{% for x in m.content | selectattr('type', 'eq', 'text') %}{{ x.text }}{% endfor %}",
    "qwen2_5_vl": "{{ m.content }}",
}
_TEXT = COMMON | SHAPE | {"vocab_size": 320, "num_key_value_heads": 2, "initializer_range": 0.1}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.2}


def random_picture(seed, width, height):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def as_url(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@dataclass
class VisionModel:
    kind: str
    folder: Path
    oracle: Any
    processor: Any

    @torch.inference_mode()
    def logits(self, ids, images):
        inputs = dict(self.processor(images, return_tensors="pt")) if images else {}
        ids = torch.tensor([ids])
        if self.kind == "qwen2_5_vl":
            self.oracle.model.rope_deltas = None
            inputs["mm_token_type_ids"] = (ids == IMAGE_ID).int()
        return self.oracle(ids, **inputs).logits[0]

    def count_encodings(self, monkeypatch):
        kind, calls = Clip if self.kind == "llava" else QwenEncoder, []
        encode = kind.encode
        monkeypatch.setattr(kind, "encode", lambda *given: calls.append(1) or encode(*given))
        return calls


def _llava():
    tower = _TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 12}
    config = AutoConfig.for_model(
        "llava",
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=tower | {"model_type": "clip_vision_model"},
        image_token_index=IMAGE_ID,
    )
    crop = {"height": 12, "width": 12}
    return config, CLIPImageProcessorPil(
        size={"shortest_edge": 12}, crop_size=crop, image_std=[0.2, 0.3, 0.4]
    )


def qwen_vl():
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "window_size": 16}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = AutoConfig.for_model(
        "qwen2_5_vl",
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config=tower | {"fullatt_block_indexes": [1]},
        image_token_id=IMAGE_ID,
        vision_start_token_id=IMAGE_ID + 1,
        vision_end_token_id=IMAGE_ID + 2,
    )
    size = {"shortest_edge": 64, "longest_edge": 1200}
    return config, Qwen2VLImageProcessorPil(size=size, patch_size=4)


@torch.no_grad()
def save_vision_model(kind, folder, tokenizer_from):
    config, processor = _llava() if kind == "llava" else qwen_vl()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "projector" in name:
                weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(tokenizer_from / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>", "<start>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    turn = "{{ m.role | upper }}: " + _CONTENT[kind]
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}" + turn + " {% endfor %}ASSISTANT:"
    )
    return VisionModel(kind, folder, model, processor)
