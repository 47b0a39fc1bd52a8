"""Each trained drafter, transcribed plainly from its layout, and fitted to a tiny target.

`after(ids, path)` gives a drafter's logits for the token that follows `ids` and then the drafted
`path`. It shares no code with Stoker, and uses no cache.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

VOCAB, HIDDEN, HEADS = 64, 32, 2
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 128,
}


def make_target():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = LLAMA | {"num_hidden_layers": 7, "initializer_range": 0.25, "eos_token_id": None}
    return LlamaForCausalLM(LlamaConfig.from_dict(sizes)).eval().requires_grad_(False)


def linear(inputs, outputs, bias=False):
    return nn.Linear(inputs, outputs, bias=bias)


class Drafter(nn.Module):
    file = "model.safetensors"

    def __init__(self, target):
        super().__init__()
        self.__dict__["target"] = target  # Not a part of this module.

    def embed(self, ids):
        return self.target.model.embed_tokens(ids)

    def states(self, ids):
        """The inputs of the target's layers, and then its last hidden state after the norm."""
        return self.target.model(ids, output_hidden_states=True).hidden_states

    def fit(self, texts, num_steps):
        optimizer, states = torch.optim.Adam(self.parameters(), 1e-2), self.states(texts)
        for _ in range(num_steps):
            optimizer.zero_grad()
            guesses = self.guesses(states, texts)
            sum(
                F.cross_entropy(logits.flatten(0, 1), ids.flatten()) for logits, ids in guesses
            ).backward()
            optimizer.step()
        return self.requires_grad_(False)

    def save(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.file.endswith(".safetensors"):
            save_file(self.state_dict(), folder / self.file)
        else:
            torch.save(self.state_dict(), folder / self.file)
        return folder


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = linear(width, width, bias=True)

    def forward(self, x):
        return x + F.silu(self.linear(x))


class Medusa(Drafter):
    file, config = "medusa_lm_head.pt", {"medusa_num_heads": 2, "medusa_num_layers": 1}

    def __init__(self, target):
        super().__init__(target)
        for head in "012":
            self.add_module(head, nn.Sequential(Residual(HIDDEN), linear(HIDDEN, VOCAB)))

    def guesses(self, states, ids):
        return [
            (head(states[-1][:, : -2 - i]), ids[:, 2 + i :])
            for i, head in enumerate(self.children())
        ]

    def after(self, ids, path):
        return self.get_submodule(str(len(path)))(self.states(torch.tensor([ids]))[-1][0, -2])


class ReDrafter(Drafter):
    config = {  # noqa: RUF012
        "model_type": "recurrent_drafting_drafter",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "exit_dim": 48,
        "num_draft_layers": 2,
        "rnn": True,
    }

    def __init__(self, target):
        super().__init__(target)
        self.rnn_w, self.rnn_u = linear(HIDDEN, HIDDEN), linear(HIDDEN, HIDDEN, bias=True)
        self.input_proj = linear(2 * HIDDEN, 48, bias=True)
        self.lm_head = nn.Sequential(Residual(48), Residual(48), linear(48, VOCAB))

    def logits(self, hidden, tokens):
        state = torch.zeros_like(hidden)
        for ids in tokens:
            state = F.silu(self.rnn_w(self.embed(ids)) + self.rnn_u(state))
        return self.lm_head(self.input_proj(torch.cat([hidden, state], -1)))

    def guesses(self, states, ids):
        first, second = ids[:, 1:-2], ids[:, 2:-1]
        hidden = states[-1][:, :-3]
        return [
            (self.logits(hidden, [first]), second),
            (self.logits(hidden, [first, second]), ids[:, 3:]),
        ]

    def after(self, ids, path):
        return self.logits(
            self.states(torch.tensor([ids]))[-1][0, -2], torch.tensor([ids[-1], *path])
        )


def norm():
    module = nn.RMSNorm(HIDDEN, eps=1e-6)
    module.weight.data.uniform_(0.5, 1.5)
    return module


class EagleLayer(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        attention = {f"{x}_proj": linear(HIDDEN if x == "o" else inputs, HIDDEN) for x in "qkvo"}
        self.self_attn = nn.ModuleDict(attention)
        widths = {"gate_proj": (HIDDEN, 64), "up_proj": (HIDDEN, 64), "down_proj": (64, HIDDEN)}
        self.mlp = nn.ModuleDict({name: linear(*each) for name, each in widths.items()})
        self.post_attention_layernorm = norm()

    def forward(self, x, residual):
        q, k, v = (
            self.self_attn[f"{each}_proj"](x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for each in "qkv"
        )
        half = q.shape[-1] // 2
        turns = torch.arange(x.shape[1])[:, None] / 10000 ** (torch.arange(half) / half)
        q, k = (
            torch.complex(*each.chunk(2, -1)) * torch.polar(torch.ones(()), turns)
            for each in (q, k)
        )
        q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        residual = residual + self.self_attn["o_proj"](mixed)
        x, mlp = self.post_attention_layernorm(residual), self.mlp
        return residual + mlp["down_proj"](F.silu(mlp["gate_proj"](x)) * mlp["up_proj"](x))


class Eagle(Drafter):
    file, config = "pytorch_model.bin", LLAMA

    def __init__(self, target):
        super().__init__(target)
        self.fc, self.layers = linear(2 * HIDDEN, HIDDEN, True), nn.ModuleList([EagleLayer(HIDDEN)])

    def first(self, states):
        return states[-1]

    def step(self, hidden, ids):
        x = self.fc(torch.cat([self.embed(ids), hidden], -1))
        return self.layers[0](x, x)

    def logits(self, hidden):
        return self.target.lm_head(hidden)

    def guesses(self, states, ids):
        once = self.step(self.first(states)[:, :-2], ids[:, 1:-1])
        twice = self.step(once[:, :-1], ids[:, 2:-1])
        return [(self.logits(once), ids[:, 2:]), (self.logits(twice), ids[:, 3:])]

    def after(self, ids, path):
        hidden = self.first(self.states(torch.tensor([ids])))[:, :-1]
        for depth in range(len(path) + 1):
            newest = self.step(hidden, torch.tensor([ids[1:] + path[:depth]]))[:, -1:]
            hidden = torch.cat([hidden, newest], 1)
        return self.logits(newest)[0, 0]


class Eagle3(Eagle):
    file, config = "model.safetensors", LLAMA | {"draft_vocab_size": 56}

    def __init__(self, target):
        Drafter.__init__(self, target)
        self.fc, self.midlayer = linear(3 * HIDDEN, HIDDEN), EagleLayer(2 * HIDDEN)
        self.midlayer.input_layernorm, self.midlayer.hidden_norm = norm(), norm()
        self.norm, self.lm_head = norm(), linear(HIDDEN, 56)
        self.register_buffer("d2t", torch.arange(56) // 7 + 1)

    def first(self, states):
        return self.fc(torch.cat([states[2], states[3], states[4]], -1))

    def step(self, hidden, ids):
        layer = self.midlayer
        pair = [layer.input_layernorm(self.embed(ids)), layer.hidden_norm(hidden)]
        return layer(torch.cat(pair, -1), hidden)

    def logits(self, hidden):
        own = self.lm_head(self.norm(hidden))
        return own.new_full((*own.shape[:-1], VOCAB), -30).index_copy(
            -1, torch.arange(56) + self.d2t, own
        )
