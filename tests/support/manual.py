"""Reads the fenced blocks of the manual's pages. docs/development.md describes their marks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))


class Block(NamedTuple):
    page: Path
    mark: str
    language: str
    text: str

    @property
    def is_step(self):
        """Whether it holds commands that a reader of a guide can run on any machine."""
        return self.page in GUIDES and self.language == "sh" and self.mark != "not run"


def blocks_of(page):
    fenced = r"^(?:<!-- ([\w ]+) -->\n)?```(\w*)\n(.*?)^```$"
    return [Block(page, *found) for found in re.findall(fenced, page.read_text(), re.S | re.M)]
