"""The README and the pages under docs/, taken apart into prose, blocks and commands."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^( *)```(\w*) ?(\S*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_FILE_COMMENT = re.compile(r"# (\S+\.(?:py|yaml))\n")


@dataclass(frozen=True)
class Block:
    language: str
    file: str  # Where a reader is to save it: from its first comment, or from after its language.
    text: str

    def commands(self):
        """Of a shell block, each on one line. Of a console block, those after a prompt."""
        lines = re.sub(r"\\\n\s*", "", self.text).splitlines()
        if self.language == "console":
            return [line[2:] for line in lines if line.startswith("$ ")]
        return [line.strip() for line in lines if line.strip() and line.strip()[0] != "#"]


def blocks_of(page):
    blocks = []
    for _, language, file, text in _BLOCK.findall(page.read_text(encoding="utf-8")):
        comment = _FILE_COMMENT.match(text)
        blocks.append(Block(language, comment[1] if comment else file, text))
    return blocks


def prose_of(page):
    prose = _BLOCK.sub("", page.read_text(encoding="utf-8"))
    assert "```" not in prose, f"{page.name} has a block that cannot be read"
    return prose


def expand(command):
    """Its words and its leading variables, as a shell would pass them on. It does not run it."""
    command = re.sub(r"\s+(&|# .*)$", "", command).removeprefix("export ")
    script = f"printf '%s\\0' {command}"
    done = subprocess.run(["bash", "-fc", script], capture_output=True, text=True, check=True)
    words, variables = done.stdout.split("\0")[:-1], {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    return words, variables
