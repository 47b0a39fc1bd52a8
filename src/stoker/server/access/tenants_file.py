"""Reads the keys that flags and the file of tenants give. No message ever quotes a key."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import read_text
from stoker.core.checks import Checks, quoted
from stoker.core.errors import ConfigError
from stoker.core.yaml_files import is_null, parse_settings, suggestion
from stoker.server.access.keys import digest_of
from stoker.server.settings import Tenant

_QUOTAS = ("max_concurrent_requests", "requests_per_minute", "tokens_per_minute")
_FLAG_TENANT = "default"

_check = Checks(lambda message, _name: ConfigError(message))


def read_keys(
    path: Path | None, api_keys: Sequence[str], admin_keys: Sequence[str]
) -> tuple[list[Tenant], list[bytes]]:
    """The tenants, and the digests of the admins' keys."""
    tenants, admins = [], _digests(list(admin_keys), "--admin-key")
    if api_keys:
        tenants.append(Tenant(name=_FLAG_TENANT, key_digests=_digests(list(api_keys), "--api-key")))
    if path is not None:
        values = _section(parse_settings(read_text(path), path), ("tenants", "admin_keys"), path)
        if not isinstance(listed := values.get("tenants"), dict) or not listed:
            raise ConfigError(f"{path} must have `tenants:`, with each tenant's name under it.")
        if api_keys and _FLAG_TENANT in listed:
            raise ConfigError(f"--api-key is the tenant {_FLAG_TENANT}, which {path} has too.")
        tenants += [_read_tenant(name, settings, path) for name, settings in listed.items()]
        admins += _digests(values.get("admin_keys", []), f"admin_keys in {path}")
    owners = dict.fromkeys(admins, "the admins")
    for tenant in tenants:
        for digest in tenant.key_digests:
            if owners.setdefault(digest, name := quoted(tenant.name)) != name:
                raise ConfigError(f"{name} and {owners[digest]} have the same key. Change one.")
    return tenants, admins


def _read_tenant(name: str, settings: Any, path: Path) -> Tenant:
    where = f"the tenant {quoted(name)} in {path}"
    values = _section(settings, ("keys", "weight", "cache_group", *_QUOTAS), where)
    if not name.strip() or not name.isprintable() or not values.get("keys"):
        raise ConfigError(f"A name and at least one of `keys` are needed for {where}.")
    if not isinstance(group := values.get("cache_group"), str | None):
        raise _check.refuse(f"cache_group of {where}", "a name", group)
    quotas: dict[str, Any] = {
        key: _check.integer(f"{key} of {where}", _number(values[key]), 1, 2**53)
        for key in _QUOTAS
        if key in values
    }
    return Tenant(
        name=name,
        key_digests=_digests(values["keys"], f"keys of {where}"),
        weight=_check.number(f"weight of {where}", _number(values.get("weight", "1")), 0.001, 1000),
        cache_group=group,
        **quotas,
    )


def _section(values: Any, known: Sequence[str], where: object) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ConfigError(f"Expected {', '.join(known)} under {where}.")
    for key in values:
        if key not in known:  # It could be a key in the wrong place, so only a near miss is shown.
            guess = suggestion(key, (each for each in known if each not in values))
            problem = f"no setting {quoted(key)}" if guess else "a setting that is not known"
            advice = guess or f" Use {', '.join(known)}."
            raise ConfigError(f"There is {problem} for {where}.{advice}")
    return {key: value for key, value in values.items() if not is_null(value)}


def _number(text: Any) -> Any:
    try:
        return int(number) if (number := float(text)).is_integer() else number
    except (TypeError, ValueError):
        return text


def _digests(keys: Any, where: str) -> list[bytes]:
    listed = keys if isinstance(keys, list) else [keys]
    stripped = [key.strip() if isinstance(key, str) else "" for key in listed]
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in stripped):
        raise ConfigError(f"{where} takes keys of ASCII characters, with no spaces and none empty.")
    return list(map(digest_of, stripped))
