"""Says what to install when a feature needs more than Stoker's own dependencies."""

from importlib.util import find_spec

from stoker.core.errors import ConfigError


def needs_extra(feature: str, extra: str) -> str:
    """By its folder: PyPI has no Stoker, and a package of that name would be someone else's."""
    return f"{feature} needs the `{extra}` extra. In Stoker's folder, run: pip install '.[{extra}]'"


def require_triton_extra(feature: str) -> None:
    require_extra(feature, "tritonserver", "tritonclient", "grpc", "google")


def require_extra(feature: str, extra: str, *modules: str) -> None:
    try:
        is_installed = all(map(find_spec, modules))
    except ModuleNotFoundError:  # Of a parent package.
        is_installed = False
    if not is_installed:
        raise ConfigError(needs_extra(feature, extra))
