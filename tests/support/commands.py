"""The `stoker` command in this process, the logits of what it writes, and keys to sign with."""

import os
import subprocess
import sys

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from typer.testing import CliRunner

from stoker.cli.main import app
from stoker.core.config import EngineConfig, KvCacheConfig
from stoker.worker.startup import load_worker
from tests.support.logits import worker_logits

IDS = list(range(40, 104))
BRIEF_CALIBRATION = ("--calib_size", 16, "--calib_max_seq_length", 64)


def stoker(*arguments, exit_code=0):
    """Its output. A `StokerError` is raised, not printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def logits_of(model, ids=IDS, *, ops=(), kv_cache_dtype="auto", **settings):
    cache = KvCacheConfig(max_tokens=256, dtype=kv_cache_dtype)
    config = EngineConfig(
        model=model, dtype="float32", device="cpu", kv_cache_config=cache, **settings
    )
    return worker_logits(load_worker(config, *ops), ids)


def error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


def write_keys(folder, name="key", password=None):
    key, pem = ed25519.Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    lock = (
        serialization.BestAvailableEncryption(password)
        if password
        else serialization.NoEncryption()
    )
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    public.write_bytes(key.public_key().public_bytes(pem, form))
    return private, public


def start_batch(*arguments):
    command = [sys.executable, "-m", "stoker", "batch", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
