"""What the manual's prose points at exists: pages, headings, files, flags and variables."""

import re

import pytest
import typer

from stoker.cli import borrowed_flags
from stoker.cli.command import own_flags
from stoker.cli.main import app
from tests.support.manual import PAGES, ROOT, prose_of

OTHER_PROGRAMS_FLAGS = {"--cuda-graph-trace"}  # Nsight Systems's.

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def text_of(*patterns):
    return "".join(path.read_text("utf-8") for each in patterns for path in ROOT.glob(each))


def flags_in(text):
    found = re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w*-])", text)
    return {flag.replace("_", "-") for flag in found}


def commands_under(command):
    children = getattr(command, "commands", {}).values()
    return [command, *(each for child in children for each in commands_under(child))]


@pytest.fixture(scope="module")
def flags():
    known = {"--help", *OTHER_PROGRAMS_FLAGS, *borrowed_flags.RENAMED, *borrowed_flags._REFUSED}
    for command in commands_under(typer.main.get_command(app)):
        known |= own_flags(command).keys() | flags_in(command.epilog or "")
    for row in borrowed_flags._IDLE:
        known |= flags_in(f"{row.switches} {row.valued}")
    return known | set(re.findall(r'"(--[\w-]+)"', text_of("benchmarks/*.py")))


@each_page
def test_links_and_paths_lead_somewhere(page):
    prose = prose_of(page)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
    folders = "benchmarks|deploy|docs|examples|scripts|src|tests"
    for path in re.findall(rf"(?:`|`[^`\n]* )((?:{folders})/[\w./-]+)[^`\n]*`", prose):
        assert (ROOT / path).exists(), path


@each_page
def test_flags_exist(page, flags):
    assert flags_in(prose_of(page)) - flags == set()


def test_variables_exist():
    served = typer.main.get_command(app).commands["serve"].params
    known = {f"STOKER_{each.name.upper()}" for each in served}
    known |= set(re.findall(r"STOKER_\w+", text_of("src/**/*.py", "tests/support/*.py")))
    assert set(re.findall(r"STOKER_\w+", text_of("README.md", "docs/*.md"))) - known == set()


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", prose_of(PAGES[0]), re.MULTILINE))
    assert listed == {page.name for page in PAGES[1:]}


def test_commands_in_prose_have_their_flags():
    root = typer.main.get_command(app)
    for line in re.findall(r"`stoker\s+([^`]+)`", "".join(map(prose_of, PAGES))):
        command, words = root, line.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {"--help", *own_flags(command), *flags_in(command.epilog or "")}
        assert flags_in(line) <= known, line


def test_the_paths_for_contributors_exist():
    prose = prose_of(ROOT / "CONTRIBUTING.md")
    for path in re.findall(r"`(\w+/[\w./]*)`", prose):
        assert (ROOT / path).exists() or (ROOT / "src/stoker" / path).exists(), path
