"""Bring .venv to the pinned versions, with this checkout installed. `--dev` adds the test tools.

It uses only the standard library, and calls pip only for what is missing or out of date.
"""

import json
import platform
import re
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "scripts" / "pins.txt"
TRITON_BESIDE_CPU_TORCH = "triton==3.6.0"
# 77 MB. With its dependencies, pip would also fetch the build for CUDA 12.
NIXL_WITHOUT_DEPENDENCIES = ["nixl==1.5.2", "nixl-cu13==1.5.2"]
EDITABLE_BUILD_TOOLS = ["hatchling", "editables"]


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def installed() -> dict[str, metadata.Distribution]:
    found = metadata.distributions(path=[sysconfig.get_path("purelib")])
    return {name_of(package.name): package for package in found if package.name}


def pip_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--constraint", str(PINS), *arguments]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("Set-up failed: pip's message is above.")


def install_pinned(requirements: list[str]) -> None:
    packages = installed()
    wanted = [line for line in requirements if name_of(line) not in packages]
    for pin in PINS.read_text().splitlines():
        package = packages.get(name_of(pin)) if pin[:1].isalnum() else None
        if package and package.version.partition("+")[0] != pin.partition("==")[2]:
            wanted.append(pin)
    if wanted:
        pip_install(*wanted)


def is_checkout_installed() -> bool:
    package = installed().get("stoker")
    origin = json.loads((package and package.read_text("direct_url.json")) or "{}")
    return origin.get("url") == ROOT.as_uri() and origin.get("dir_info", {}).get("editable", False)


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("Run scripts/setup, which calls this inside .venv.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    install_pinned(project["dependencies"] + project["optional-dependencies"]["tritonserver"])
    if "--dev" in sys.argv:
        tools = project["optional-dependencies"]["dev"]
        install_pinned([tool for tool in tools if name_of(tool) != "triton"])
        if sys.platform == "linux" and "triton" not in installed():
            pip_install(TRITON_BESIDE_CPU_TORCH)
        if (sys.platform, platform.machine()) == ("linux", "x86_64") and "nixl" not in installed():
            pip_install("--no-deps", *NIXL_WITHOUT_DEPENDENCIES)
    if not is_checkout_installed():
        install_pinned(EDITABLE_BUILD_TOOLS)
        pip_install("--no-deps", "--no-build-isolation", "--editable", str(ROOT))


if __name__ == "__main__":
    main()
