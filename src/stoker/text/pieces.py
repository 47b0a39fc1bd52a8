"""The bytes that each token adds in the middle of a text.

With these, decoding is a concatenation: it needs no window of earlier tokens, and gives the same
text however the tokens are grouped.
"""

import json
import re

import tokenizers

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Pieces(dict[int, bytes]):
    """Token id to bytes, filled on first use. An id that names no token has none."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        skip_special_tokens: bool,
        markup: tuple[str, ...] = (),
    ) -> None:
        """A special token that is part of a string in `markup` is never skipped."""
        super().__init__()
        self._backend = backend
        self._decoder = backend.decoder
        kinds = _decoder_kinds(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        self._is_byte_level = "ByteLevel" in kinds
        self._has_byte_tokens = "ByteFallback" in kinds
        if skip_special_tokens:
            kept = "\0".join(markup)
            for token_id, token in backend.get_added_tokens_decoder().items():
                if token.special and token.content not in kept:
                    self[token_id] = b""

    def __missing__(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        piece = self[token_id] = b"" if token is None else self._bytes_of(token)
        return piece

    def opening(self, token_id: int) -> bytes:
        """The token's bytes at the very start of a text, where some decoders drop a space."""
        piece = self[token_id]
        if piece.startswith(b" "):
            alone = self._decode([self._backend.id_to_token(token_id) or ""]).encode()
            if alone == piece[1:]:
                return alone
        return piece

    def _bytes_of(self, token: str) -> bytes:
        if self._is_byte_level:
            try:
                return bytes(map(_ALPHABET.__getitem__, token))
            except KeyError:  # An added token, stored as plain text.
                return token.encode()
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat the ends of a text specially, so put the token between two others.
        before = self._decode(["a"])
        after = self._decode(["a", "a"])[len(before) :]
        return self._decode(["a", token, "a"])[len(before) :].removesuffix(after).encode()

    def _decode(self, tokens: list[str]) -> str:
        return self._decoder.decode(tokens) if self._decoder else " ".join(tokens)


def _decoder_kinds(decoder: dict) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_kinds, decoder.get("decoders", [])))
