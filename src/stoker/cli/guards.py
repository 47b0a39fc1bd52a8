"""Settings that protect a server. An empty one is refused: its value has likely gone missing."""

from pathlib import Path

from stoker.core.errors import ConfigError

_OPEN = "leave the server open"
_GUARDS = {
    **dict.fromkeys(("api_key", "admin_key", "tenants"), _OPEN),
    **dict.fromkeys(("ssl_ca_certs", "grpc_use_ssl_mutual"), _OPEN),
    **dict.fromkeys(("http_restricted_api", "grpc_restricted_protocol"), _OPEN),
    **dict.fromkeys(("ssl_certfile", "grpc_use_ssl"), "turn TLS off"),
    "allowed_hosts": "let the server answer to other names",
    "worker_ca_certs": "trust whatever this system trusts",
    "verify_key": "let unsigned engines load",
    "kv_transfer_key": "let any client forge a hand-over",
    "config": "drop the file's keys and certificates",
}


def check_guard(name: str, text: str, where: str) -> None:
    """`text` was given for the setting `name`, as the variable, key or flag `where`."""
    if name in _GUARDS and not text.strip():
        raise ConfigError(
            f"{where} is empty, which would {_GUARDS[name]}. Give it a value, or leave it out."
        )


def check_guard_flags(values: dict[str, object]) -> None:
    for name, value in values.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            text = "" if each == Path("") else each
            if isinstance(text, str):
                check_guard(name, text, "--" + name.replace("_", "-"))
