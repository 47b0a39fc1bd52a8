"""Says what to install when a feature needs more than Stoker's own dependencies."""

from importlib.util import find_spec

from stoker.core.errors import ConfigError


def require_triton_extra(feature: str) -> None:
    if not all(map(find_spec, ("tritonclient", "grpc", "google"))):
        raise ConfigError(
            f"{feature} needs Stoker's `tritonserver` extra. Install it, or just its one package: "
            "pip install 'tritonclient[grpc]'"
        )


def require_extra(feature: str, extra: str, *modules: str) -> None:
    try:
        is_installed = all(map(find_spec, modules))
    except ModuleNotFoundError:  # Of a parent package.
        is_installed = False
    if not is_installed:
        raise ConfigError(f"{feature} needs Stoker's `{extra}` extra: pip install '.[{extra}]'")
