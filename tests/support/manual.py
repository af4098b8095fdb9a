"""Reads the manual's fenced blocks, so that tests run the text that a user would copy."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def blocks(page: str) -> list[str]:
    fenced = re.findall(r"^ *(```|~~~)[^\n]*\n(.*?)\n *\1$", (ROOT / page).read_text(), re.M | re.S)
    return [text for _, text in fenced]


def block(page: str, containing: str) -> str:
    """Return the page's only block that contains this text."""
    (found,) = [text for text in blocks(page) if containing in text]
    return found
