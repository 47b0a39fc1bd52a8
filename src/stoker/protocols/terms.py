"""The fields of a request that concern the server and not the answer."""

from msgspec import Struct

from stoker.core.checks import Checks
from stoker.core.errors import RequestError
from stoker.protocols.fields import read_item
from stoker.protocols.job import Json

MAX_PRIORITY = 1000

_MAX_SALT_LENGTH = 1024

_check = Checks(RequestError)


class Terms(Struct, frozen=True, kw_only=True):
    priority: int = 0
    cache_salt: str | None = None
    deadline_seconds: float | None = None
    return_perf_metrics: bool = False


NO_TERMS = Terms()


def take_terms(fields: Json, *, has_timings: bool) -> Terms:
    """Removes them from `fields`. A route without timings leaves that field, to be refused."""
    names = (x for x in Terms.__struct_fields__ if has_timings or x != "return_perf_metrics")
    if not (given := {name: fields.pop(name) for name in names if name in fields}):
        return NO_TERMS
    terms = read_item(given, Terms, "")
    _check.integer("priority", terms.priority, -MAX_PRIORITY, MAX_PRIORITY)
    if terms.deadline_seconds is not None:
        _check.number("deadline_seconds", terms.deadline_seconds, 0.001, 86400)
    if terms.cache_salt is not None and not 0 < len(terms.cache_salt) <= _MAX_SALT_LENGTH:
        expected = f"a string of 1 to {_MAX_SALT_LENGTH} characters"
        raise _check.refuse("cache_salt", expected, terms.cache_salt)
    return terms
