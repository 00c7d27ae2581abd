"""Draws the manual's pictures: `make figures`. Those of an example come from its own code."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from experiments import boundary, quotes
from experiments.pages import DOCS, examples


def main() -> None:
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for example in examples(page):
            if drawn := re.search(r'\.plot\("(.+)"\)', example):
                with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                    exec(example, {})
                    shutil.copy(Path(drawn[1]), DOCS)
    boundary.main()
    quotes.main()


if __name__ == "__main__":
    main()
