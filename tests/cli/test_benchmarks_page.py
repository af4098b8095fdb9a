"""`make benchmarks` fills the page from one run, and says which sections failed."""

import argparse

import pytest

from examples.measure import benchmarks, markdown, sections

PAGE = "Prose.\n" + "".join(f"<!-- measured: {name} -->\nstale\n<!-- end -->\n" for name in ("bad", "good"))
SECTIONS = {
    "bad": lambda launcher: launcher.run("training", "no_such_module"),
    "good": lambda launcher: launcher.run("training", "calendar", "1999", "1"),
}


def measure(tmp_path, only=None, quick=False):
    (page := tmp_path / "page.md").write_text(PAGE)
    options = argparse.Namespace(only=only, quick=quick, directory=tmp_path)
    return benchmarks.measure(SECTIONS, page, tmp_path / "output", options), page.read_text()


@pytest.fixture(autouse=True)
def no_wait_for_other_tests_files(monkeypatch):
    monkeypatch.setattr("os.sync", lambda: None)


def test_the_page_has_one_block_for_each_section():
    assert sorted(markdown.block_names(benchmarks.PAGE.read_text())) == sorted(sections.SECTIONS)


def test_a_failed_section_is_named_keeps_no_older_figure_and_does_not_stop_the_next(tmp_path):
    failed, page = measure(tmp_path)
    assert failed == ["bad"]
    assert page.startswith("Prose.\n") and "January 1999" in page and "stale" not in page
    assert "No module named no_such_module" in (tmp_path / "output/bad/1.log").read_text()


@pytest.mark.parametrize("options", [{"only": ["good"]}, {"quick": True}])
def test_a_partial_or_quick_run_leaves_the_page_as_it_is(tmp_path, options):
    assert measure(tmp_path, **options)[1] == PAGE
    assert "January 1999" in (tmp_path / "output/page.md").read_text()
