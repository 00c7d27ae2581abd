"""Reads the docs' examples, and writes measured tables into them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def examples(page: Path) -> list[str]:
    """Its blocks of Python."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def replace(page: str, name: str, text: str) -> None:
    """Puts text between the page's comments `<!-- name -->` and `<!-- /name -->`."""
    path, marks = DOCS / page, f"(<!-- {name} -->\n).*?(<!-- /{name} -->)"
    content, count = re.subn(
        marks,
        lambda found: f"{found[1]}{text}\n{found[2]}",
        path.read_text("utf-8"),
        flags=re.DOTALL,
    )
    if count != 1:
        raise ValueError(f"{path} must have one section marked {name}; it has {count}.")
    path.write_text(content, "utf-8")
