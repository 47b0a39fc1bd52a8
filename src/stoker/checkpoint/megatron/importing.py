"""Finds a checkpoint in an archive or a run's folder, and writes it with a Llama's names."""

import contextlib
import logging
import pickle
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import yaml
from torch import Tensor

from stoker.checkpoint.megatron import settings as megatron
from stoker.checkpoint.megatron.settings import Settings
from stoker.checkpoint.megatron.shards import Sharded, list_tensors
from stoker.checkpoint.vocabulary import read_vocabulary, vocabulary_file
from stoker.checkpoint.writing import ShardWriter, copy_text_files, write_json
from stoker.core.errors import ModelError

logger = logging.getLogger(__name__)

_LATEST = "latest_checkpointed_iteration.txt"
_NAME = re.compile(r"(?:model\.|module\.)*((?:embedding|decoder|output_layer)\..*)")
_LAYERS = "decoder.layers."
# The second of each is Megatron's own name without Transformer Engine.
_NORMS = {
    "input_layernorm": ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    "post_attention_layernorm": ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
}
# What a damaged or unusual file can make its readers raise.
_DAMAGE = (
    *(tarfile.TarError, yaml.YAMLError, EOFError, LookupError),
    *(AttributeError, TypeError, ValueError, RuntimeError, ArithmeticError, OSError),
)


def is_megatron(model: str) -> bool:
    path = Path(model).expanduser()
    signs = (*megatron.YAML_FILES, megatron.ARGUMENTS_FILE, _LATEST)
    if path.is_file():
        return path.suffix == ".nemo"
    return not (path / "config.json").exists() and any((path / x).is_file() for x in signs)


@contextlib.contextmanager
def as_hugging_face(model: str, output: Path) -> Iterator[str]:
    """`model` itself, or else a copy of it that lies near `output` for as long as it is needed."""
    if not is_megatron(model):
        yield model
        return
    near = next(x for x in output.expanduser().absolute().parents if x.is_dir())
    with contextlib.ExitStack() as stack:
        try:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(".stoker", dir=near)))
            _import(Path(model).expanduser(), scratch / "unpacked", scratch / "model")
        except ModelError as error:
            raise ModelError(f"Cannot import {model}. {error}") from None
        except pickle.UnpicklingError:  # PyTorch's message advises running it.
            raise ModelError(f"Cannot import {model}. A pickle is damaged or holds code.") from None
        except _DAMAGE as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise ModelError(f"Cannot import {model} ({cause}).") from None
        yield str(scratch / "model")


def _import(root: Path, scratch: Path, target: Path) -> None:
    if root.is_file():
        _unpack(root, scratch)
        root = scratch
    if (root / _LATEST).is_file():
        step = (root / _LATEST).read_text().strip()
        root /= step if step == "release" else f"iter_{int(step):07}"
    settings = megatron.read_settings(root)
    config, writer = megatron.llama_config(settings), ShardWriter(target)
    tensors = _by_layer(list_tensors(root), config["num_hidden_layers"])
    target.mkdir()
    num_tokens = _copy_tokenizer(root, settings, target)
    embedding = _take(tensors, "embedding.word_embeddings.weight")
    # Megatron pads the vocabulary so that ranks divide it.
    size = min(num_tokens or settings.get("vocab_size") or len(embedding), len(embedding))
    config |= {"vocab_size": size, "dtype": str(embedding.dtype).removeprefix("torch.")}
    config["tie_word_embeddings"] = "output_layer.weight" not in tensors
    writer.add({"model.embed_tokens.weight": embedding[:size]})
    for index in range(config["num_hidden_layers"]):
        layer = _layer(tensors, f"{_LAYERS}{index}.", config)
        writer.add({f"model.layers.{index}.{name}.weight": x for name, x in layer.items()})
    writer.add({"model.norm.weight": _take(tensors, "decoder.final_layernorm.weight")})
    if not config["tie_word_embeddings"]:
        writer.add({"lm_head.weight": _take(tensors, "output_layer.weight")[:size]})
    elif settings.get("share_embeddings_and_output_weights") is False or settings.get(
        "untie_embeddings_and_output_weights"
    ):
        raise ModelError("It has no tensor output_layer.weight.")
    if tensors:
        raise ModelError(f"It has tensors that a Llama lacks, such as {min(tensors)}.")
    writer.finish()
    write_json(target / "config.json", config)
    shutil.rmtree(scratch, ignore_errors=True)


def _unpack(path: Path, target: Path) -> None:
    """Only plain files are written, so no later member can be led elsewhere by a link."""
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
                raise ModelError(f"Its member {member.name!r} is a link, or leads outside it.")
            if source := archive.extractfile(member):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                with (target / name).open("wb") as file:
                    shutil.copyfileobj(source, file)


def _by_layer(stored: dict[str, Sharded], num_layers: int) -> dict[str, Sharded]:
    """The model's own, without an optimizer's, and with stacked layers taken apart."""
    tensors = {}
    for key, tensor in stored.items():
        if not (found := _NAME.fullmatch(key)) or "_extra_state" in key or "inv_freq" in key:
            continue
        rest = found[1].removeprefix(_LAYERS)
        if rest == found[1] or rest[0].isdigit():
            tensors[found[1]] = tensor
        elif tensor.shape[0] != num_layers:
            raise ModelError(f"{key} has {tensor.shape[0]} layers, not {num_layers}.")
        else:
            tensors |= {f"{_LAYERS}{i}.{rest}": tensor.layer(i) for i in range(num_layers)}
    return tensors


def _take(tensors: dict[str, Sharded], *names: str) -> Tensor:
    for name in names:
        if name in tensors:
            return tensors.pop(name).read()
    raise ModelError(f"It has no tensor {names[0]}.")


def _layer(tensors: dict[str, Sharded], prefix: str, config: Settings) -> dict[str, Tensor]:
    def take(*names: str) -> Tensor:
        return _take(tensors, *(prefix + name for name in names))

    num_groups, dim = config["num_key_value_heads"], config["head_dim"]
    # Each group has its query heads, one head of keys and one of values.
    widths = [config["num_attention_heads"] // num_groups * dim, dim, dim]
    fused = take("self_attention.linear_qkv.weight")
    if len(fused) != num_groups * sum(widths):
        raise ModelError(
            f"{prefix}self_attention.linear_qkv has {len(fused)} rows, but num_attention_heads, "
            f"num_query_groups and kv_channels imply {num_groups * sum(widths)}."
        )
    qkv = fused.unflatten(0, (num_groups, -1)).split(widths, 1)
    gate, up = take("mlp.linear_fc1.weight").chunk(2)
    return {
        **{f"self_attn.{x}_proj": rows.flatten(0, 1) for x, rows in zip("qkv", qkv, strict=True)},
        "self_attn.o_proj": take("self_attention.linear_proj.weight"),
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": take("mlp.linear_fc2.weight"),
        **{name: take(*stored) for name, stored in _NORMS.items()},
    }


def _copy_tokenizer(root: Path, settings: Settings, target: Path) -> int | None:
    """Returns its number of tokens, if the checkpoint holds one."""
    for folder in (root / "context" / "nemo_tokenizer", root / "tokenizer"):
        copy_text_files(folder, target)
    named = settings["tokenizer"] if isinstance(settings.get("tokenizer"), dict) else {}
    pieces = root / Path(str(named.get("model")).removeprefix("nemo:")).name
    if named.get("library") == "sentencepiece" and pieces.is_file():
        shutil.copyfile(pieces, target / "tokenizer.model")
        vocabulary = read_vocabulary(target / "tokenizer.model").get_vocab()
        roles = {"bos_token": "<s>", "eos_token": "</s>"}
        roles = {role: token for role, token in roles.items() if token in vocabulary}
        write_json(target / "tokenizer_config.json", roles)
    elif named.get("library") == "huggingface":
        logger.info("Its tokenizer is %s, which --tokenizer can fetch.", named.get("type"))
    path = vocabulary_file(target)
    return None if path is None else read_vocabulary(path).get_vocab_size()
