"""Write a folder that `load_format="dummy"` can serve text from: a config and a made-up tokenizer.

    python benchmarks/dummy_model.py benchmarks/configs/llama-3.1-8b /tmp/llama-dummy

The tokenizer is a byte-level BPE of the model's full vocabulary size, so text costs what it does
with the real one. Each word that `stoker bench serve` sends is one token, and no BOS is added.
"""

import argparse
import json
import random
import shutil
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stoker.checkpoint.files import read_json
from stoker.tools.bench.workload import WORDS

SPACE = "Ġ"  # How a byte-level vocabulary spells a space.
LONGEST_TOKEN = 9
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_dummy_model(config_folder: Path, target: Path) -> Path:
    config = read_json(config_folder / "config.json")
    special_ids = {}
    for role in ("bos", "eos"):
        ids = config.get(f"{role}_token_id")
        if ids is not None:
            special_ids[role] = ids[0] if isinstance(ids, list) else ids
    specials = {token_id: f"<|{role}|>" for role, token_id in special_ids.items()}
    settings = {f"{role}_token": specials[token_id] for role, token_id in special_ids.items()}
    target.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(config_folder / "config.json", target / "config.json")
    build_tokenizer(config["vocab_size"], specials).save(str(target / "tokenizer.json"))
    settings["chat_template"] = CHAT_TEMPLATE
    (target / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return target


def build_tokenizer(vocab_size: int, specials: dict[int, str]) -> Tokenizer:
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [SPACE + word for word in WORDS]
    ordinary_ids = [token_id for token_id in range(vocab_size) if token_id not in specials]
    if len(ordinary_ids) < len(tokens):
        raise SystemExit(f"vocab_size must be at least {len(tokens) + len(specials)}.")
    rng = random.Random(0)
    known, merges = set(tokens), []
    stems = [SPACE, *string.ascii_lowercase]
    while len(tokens) < len(ordinary_ids):
        stem, letter = rng.choice(stems), rng.choice(string.ascii_lowercase)
        if (token := stem + letter) not in known:
            known.add(token)
            tokens.append(token)
            merges.append((stem, letter))
            if len(token) < LONGEST_TOKEN:
                stems.append(token)
    vocab = dict(zip(tokens, ordinary_ids, strict=True))
    vocab |= {token: token_id for token_id, token in specials.items()}
    # As in Llama 3, a word that is in the vocabulary is one token, whatever the merges say.
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials.values()))
    return tokenizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config_folder", type=Path, help="a folder that holds config.json")
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    print(write_dummy_model(arguments.config_folder, arguments.target))
