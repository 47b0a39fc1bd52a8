"""Tactics, and the tables that say which one won at each site and number of rows.

A site is an op at one shape and format. The user's own table comes first, then the one shipped for
the card. What is in neither gets its op's default.
"""

import hashlib
import logging
import os
import re
import sys
from pathlib import Path

import msgspec
import triton

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_HERE = Path(__file__).parent


class Tactic(msgspec.Struct, frozen=True, omit_defaults=True):
    """One way to run an op: a kernel with its settings, or a library call."""

    kernel: str
    block_m: int = 0
    block_n: int = 0
    block_k: int = 0
    num_warps: int = 4
    num_stages: int = 1
    # GEMM: slices of K. Decode attention: programs for each SM that sequences are split among.
    parts: int = 1
    prefetch: int = 0  # Bytes of each weight row that go to L2 early; elsewhere just on or off.

    def __str__(self) -> str:
        settings = msgspec.to_builtins(self)
        return " ".join([settings.pop("kernel"), *(f"{k}={v}" for k, v in settings.items())])


# By site: (rows, tactic) in rising order. An entry serves the sizes above the one before it.
Sites = dict[str, list[tuple[int, Tactic]]]


class _Table(msgspec.Struct):
    version: int
    sites: Sites


def _file_name(gpu_name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu_name.lower()).strip("-")


def kernel_source_hash() -> str:
    source = b"".join(path.read_bytes() for path in sorted(_HERE.glob("kernels/*.py")))
    return hashlib.sha256(source).hexdigest()[:12]


def user_table_path(gpu_name: str) -> Path:
    """Measurements hold only for the card, the compiler and the kernels that they were made on."""
    kernels = kernel_source_hash()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "stoker" / f"{_file_name(gpu_name)}-triton-{triton.__version__}-{kernels}.json"


def read_table(path: Path) -> Sites:
    if not path.exists():
        return {}
    try:
        table = msgspec.json.decode(path.read_bytes(), type=_Table)
    except (OSError, msgspec.DecodeError) as error:
        logger.warning(
            "Ignoring the tuned table %s (%s). `stoker tune` makes it again.", path, error
        )
        return {}
    if table.version != _FORMAT_VERSION:
        logger.warning("Ignoring the tuned table %s, which another release of Stoker wrote.", path)
        return {}
    return table.sites


def write_table(path: Path, sites: Sites) -> None:
    """An entry a line, so that a new measurement makes a readable diff."""
    encode = msgspec.json.encode
    blocks = [
        b"%s: [\n  %s\n]" % (encode(site), b",\n  ".join(map(encode, entries)))
        for site, entries in sorted(sites.items())
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(
        b'{"version": %d, "sites": {\n%s\n}}\n' % (_FORMAT_VERSION, b",\n".join(blocks))
    )
    partial.replace(path)


class Tactics:
    def __init__(self, gpu_name: str) -> None:
        shipped = read_table(_HERE / "tables" / f"{_file_name(gpu_name)}.json")
        self.sites: Sites = shipped | read_table(user_table_path(gpu_name))

    def find(self, site: str, rows: int) -> Tactic | None:
        return next((tactic for most, tactic in self.sites.get(site, ()) if rows <= most), None)

    def force(self, site: str, tactic: Tactic) -> None:
        self.sites[site] = [(sys.maxsize, tactic)]
