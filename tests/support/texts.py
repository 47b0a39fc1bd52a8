"""Prompts and tokenizers with known behaviour."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

FOX = "red fox, blue whale, green frog, red fox, blue whale, green frog, red fox,"
FOX_11 = " blue whale, green frog, red fox, blue whale"  # SmolLM2's next eleven tokens.
COMMA = 28
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def word_tokenizer(pieces, decoder=None):
    """A SentencePiece-style tokenizer whose ids are the indexes of `pieces`."""
    backend = Tokenizer(models.WordLevel({p: i for i, p in enumerate(pieces)}, pieces[0]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoder or decoders.Metaspace()
    return backend


def save_successor_weights(folder, successors, *, eos_id, num_heads=1):
    """A Llama in which token `i` predicts `successors[i]`, whatever came before."""
    import torch
    from safetensors.torch import save_file

    size = len(successors)
    weights = {
        "model.embed_tokens.weight": torch.eye(size),
        "model.norm.weight": torch.ones(size),
        "lm_head.weight": 10 * torch.eye(size)[:, successors].contiguous(),
    }
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}.weight"] = torch.ones(size)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj.weight"] = torch.zeros(size, size)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), size),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), num_heads),
        "num_hidden_layers": 1,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
        "eos_token_id": eos_id,
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def save_foxes_model(folder):
    """A Llama with a Metaspace tokenizer that continues `▁red` with `▁fox`, `es`, `▁run`, EOS."""
    pieces = ["<unk>", "▁red", "▁fox", "es", "▁run", "</s>"]
    save_successor_weights(folder, [*range(1, 32), 0], eos_id=5)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    word_tokenizer(pieces).save(str(folder / "tokenizer.json"))
    return folder


def prepend_bos(folder):
    """Makes SmolLM2's post-processor add the token that its chat template also begins with."""
    path = str(folder / "tokenizer.json")
    backend = Tokenizer.from_file(path)
    backend.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    backend.save(path)
