"""Stoker works when it is installed outside the checkout. Its dependencies are borrowed."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
RUNTIME = PROJECT["dependencies"] + EXTRAS["tritonserver"] + EXTRAS["otel"] + ["fsspec"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(package):
    files = (path for path in package.rglob("*") if path.is_file())
    return {path.relative_to(package) for path in files if "__pycache__" not in path.parts}


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture
def source(tmp_path):
    """The working tree's package, so that uncommitted changes are tested too."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def built_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # By way of the sdist.
    return next(source.glob("dist/*.whl"))


def git_url(source):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=source, env=environment)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_installed_command_answers(package, source, smollm, tmp_path):
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(source))
    assert files_in(site / "stoker") == files_in(source / "src" / "stoker")

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    location = run(sys.executable, "-c", "import stoker; print(stoker.__file__)", **outside)
    assert location.startswith(str(site))
    question = "What is the capital of France?"
    answer = run(site / "bin/stoker", "generate", smollm, question, "--max-tokens", "8", **outside)
    assert "Paris" in answer


def test_every_import_is_a_declared_dependency():
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "stoker", "triton"}  # A CUDA torch brings Triton.
    providers = metadata.packages_distributions()
    extras = (names for extra, names in PROJECT["optional-dependencies"].items() if extra != "dev")
    declared = set(map(name_of, [*PROJECT["dependencies"], *itertools.chain(*extras)]))
    undeclared = {
        module
        for module in imported
        if declared.isdisjoint(map(name_of, providers.get(module, [module])))
    }
    assert undeclared == set()


def test_every_dependency_is_pinned():
    pins = (ROOT / "scripts" / "pins.txt").read_text().splitlines()
    pinned = {name_of(line) for line in pins if "==" in line}
    required = RUNTIME + PROJECT["optional-dependencies"]["dev"]
    assert set(map(name_of, required)) - pinned == {"triton"}


def test_a_plain_install_takes_no_untried_major_release():
    routine_majors = {"nvidia-ml-py", "psutil", "pyzmq", "rich"}  # They keep their APIs.
    ranges = {name_of(x): Requirement(x).specifier for x in PROJECT["dependencies"]}
    assert {name for name, versions in ranges.items() if "9999" in versions} == routine_majors
    assert "1.0.0" not in ranges["tokenizers"]
