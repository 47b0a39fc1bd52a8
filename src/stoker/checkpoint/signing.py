"""Ed25519 signatures, with keys in the PEM files that OpenSSL writes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import read_bytes
from stoker.checkpoint.pem import read_pem
from stoker.core.errors import ConfigError, ModelError
from stoker.core.extras import needs_extra

Signer = Callable[[bytes], bytes]

PASSWORD_VARIABLE = "STOKER_KEY_PASSWORD"


def load_signer(key_path: str | Path) -> Signer:
    advice = "Make one with `openssl genpkey -algorithm ed25519 -out key.pem`."
    return _load_key(key_path, "private", advice).sign


def verify(content: bytes, signature_path: Path, key_path: str | Path) -> None:
    advice = "Get it with `openssl pkey -in key.pem -pubout -out key.pub`."
    key = _load_key(key_path, "public", advice)
    if not signature_path.is_file():
        raise ModelError(
            f"The engine {signature_path.parent} is not signed. Build it with --sign-key, "
            "or leave out --verify-key."
        )

    from cryptography.exceptions import InvalidSignature

    try:
        key.verify(read_bytes(signature_path, limit_bytes=1024), content)
    except InvalidSignature:
        raise ModelError(
            f"The signature of {signature_path.parent} does not match {key_path}. The engine was "
            "signed with another key, or its manifest has been altered."
        ) from None


def _load_key(path: str | Path, kind: str, advice: str) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ModuleNotFoundError:
        raise ConfigError(needs_extra("A signature", "signing")) from None

    pem = read_pem(path)
    password = os.environ.get(PASSWORD_VARIABLE, "").encode() if b"ENCRYPTED" in pem else None
    key: object
    try:
        if kind == "public":
            key = serialization.load_pem_public_key(pem)
        else:
            key = serialization.load_pem_private_key(pem, password)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if kind == "private" and password is not None:
            raise ConfigError(
                f"{path} is encrypted. Put its password in {PASSWORD_VARIABLE}."
            ) from None
        key = None
    if not isinstance(key, ed25519.Ed25519PublicKey | ed25519.Ed25519PrivateKey):
        raise ConfigError(f"{path} is not a {kind} Ed25519 key in PEM form. {advice}")
    return key
