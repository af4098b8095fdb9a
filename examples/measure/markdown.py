"""Markdown tables, and the marked blocks of a page that hold them."""

import re
from collections.abc import Iterable, Mapping, Sequence

_BLOCK = re.compile(r"<!-- measured: (?P<name>[\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def seconds(value: float) -> str:
    return f"{value:.3f}" if value < 1 else f"{value:.2f}"


def with_first(later: float, first: float) -> str:
    return f"{seconds(later)} ({seconds(first)})"


def block_names(page: str) -> list[str]:
    return [block["name"] for block in _BLOCK.finditer(page)]


def fill(page: str, blocks: Mapping[str, str]) -> str:
    """Rewrite every block of the page. One that `blocks` lacks is emptied, so no older figure stays."""

    def filled(block: re.Match[str]) -> str:
        text = blocks.get(block["name"], "Not measured yet.").strip()
        return f"<!-- measured: {block['name']} -->\n\n{text}\n\n<!-- end -->"

    return _BLOCK.sub(filled, page)
