"""A folder's tokenizer file, in today's form or an older one, as a `tokenizers.Tokenizer`."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from stoker.checkpoint.files import read_json, read_optional_json, read_text
from stoker.core.errors import ModelError, StokerError
from stoker.core.extras import needs_extra

_SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def vocabulary_file(folder: Path) -> Path | None:
    names = ["tokenizer.json", "tokenizer.model"]
    if (folder / "vocab.json").is_file():
        names.insert(1, "merges.txt")
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_vocabulary(path: Path) -> Tokenizer:
    """`path` is from `vocabulary_file`."""
    try:
        if path.name == "tokenizer.json":
            return Tokenizer.from_str(read_text(path))
        config = read_optional_json(path.with_name("tokenizer_config.json"))
        return (_byte_level_bpe if path.name == "merges.txt" else _sentencepiece)(path, config)
    except StokerError:
        raise
    except Exception as error:  # The libraries raise nothing narrower.
        raise ModelError(f"{path} is damaged ({error}). Restore it or download it again.") from None


def _byte_level_bpe(path: Path, config: dict[str, Any]) -> Tokenizer:
    lines = [x for x in read_text(path).split("\n") if x and not x.startswith("#version")]
    pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
    backend = Tokenizer(models.BPE(read_json(path.with_name("vocab.json")), pairs))
    backend.decoder = decoders.ByteLevel()
    if str(config.get("tokenizer_class")).startswith("Qwen2"):
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    else:
        prefix_space = bool(config.get("add_prefix_space"))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    return backend


def _sentencepiece(path: Path, config: dict[str, Any]) -> Tokenizer:
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except Exception as error:  # Also protobuf's own, if its version does not match.
        feature = f"{path.parent} has only SentencePiece's tokenizer.model ({error}). That"
        raise ModelError(needs_extra(feature, "sentencepiece")) from None
    stored = ModelProto.FromString(path.read_bytes())
    spec, training, kinds = stored.normalizer_spec, stored.trainer_spec, ModelProto.SentencePiece
    backend = Tokenizer(_piece_model(stored))

    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    backend.normalizer = normalizers.Sequence(steps)
    has_prefix = spec.add_dummy_prefix and config.get("add_prefix_space") is not False
    # Unless `legacy`, the text after a special token gets no space of its own.
    prefix = ("always" if config.get("legacy") else "first") if has_prefix else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prefix, split=False)
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joining, decoders.Strip(" ", int(has_prefix), 0)])

    backend.add_tokens(
        [
            AddedToken(each.piece, special=each.type != kinds.USER_DEFINED, normalized=False)
            for each in stored.pieces
            if each.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
        ]
    )
    if training.bos_id >= 0 and config.get("add_bos_token", True):
        start = {"id": "start", "ids": [training.bos_id]}
        start["tokens"] = [stored.pieces[training.bos_id].piece]
        backend.post_processor = TemplateProcessing("start $A", special_tokens=[start])
    return backend


def _piece_model(stored: Any) -> Any:
    training, scores = stored.trainer_spec, [(x.piece, x.score) for x in stored.pieces]
    if training.model_type == training.UNIGRAM:
        return models.Unigram(scores, training.unk_id, training.byte_fallback)
    if training.model_type != training.BPE:
        raise ModelError("Of SentencePiece's kinds of tokenizer.model, only BPE and unigram work.")
    ids = {piece: index for index, (piece, _) in enumerate(scores)}
    # The file has no merges: any two neighbours join if they spell a piece, the best piece first.
    merges = [
        (piece[:cut], piece[cut:])
        for piece, _ in sorted(scores, key=lambda each: -each[1])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = scores[training.unk_id][0]
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback
    )
