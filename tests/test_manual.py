"""The manual's links resolve, and some test runs every block of the README and the recipes."""

import re
from pathlib import Path

import pytest

from tests.install.run_readme import BLOCKS as README_BLOCKS
from tests.support.manual import ROOT, blocks
from tests.trainers.test_recipes import COMMANDS

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
# The examples that a block may quote, each with the test module that runs it.
EXAMPLES = {
    "examples/plain_loop.py": "tests/run/test_example.py",
    "examples/nemo3/train.py": "tests/nemo_plugin/test_nemo3.py",
}


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def resolves(link: str, page: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.+)", prose(target), re.M)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_excerpt(text: str, example: str) -> bool:
    """Return whether the example has all of the text's lines, in their order."""
    remaining = map(str.strip, (ROOT / example).read_text().splitlines())
    return all(line.strip() in remaining for line in text.splitlines() if line.strip())


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page: str) -> None:
    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(ROOT / page))
    assert [link for link in links if not resolves(link, ROOT / page)] == []


def test_the_pages_that_the_source_names_exist() -> None:
    sources = [ROOT / "Makefile", ROOT / "noxfile.py"]
    for directory in ("megatron_plugin", "nemo_plugin", "examples", "tests"):
        sources += (ROOT / directory).rglob("*.py")
    named = {link for path in sources for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text())}
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


@pytest.mark.parametrize("page", ["README.md", "docs/trainers.md", "docs/run.md"])
def test_every_block_is_run_by_a_test(page: str) -> None:
    typed = {*README_BLOCKS.values(), *COMMANDS.values()}
    others = [text for text in blocks(page) if text not in typed]
    assert [text for text in others if not any(is_excerpt(text, example) for example in EXAMPLES)] == []
    assert all((ROOT / test).exists() for test in EXAMPLES.values())
