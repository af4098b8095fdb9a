"""The settings that `doctor` shows, and the bad ones that it fails for."""

import os

import pytest

from tests.support.doctor import checks, report, text


def test_each_setting_names_where_it_came_from(tmp_path, monkeypatch):
    (file := tmp_path / "config.yaml").write_text("writers: 3\nkeep: 2\n")
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(file))
    monkeypatch.setenv("FAST_CKPT_KEEP", "5")
    values = report()["settings"]["values"]
    assert values["writers"] == {"value": 3, "origin": str(file)}
    assert values["keep"] == {"value": 5, "origin": "FAST_CKPT_KEEP"}
    assert values["fallback"] == {"value": True, "origin": "default"}


@pytest.mark.parametrize("variable", ["FAST_CKPT", "FAST_CKPT_KEEP", "FAST_CKPT_KEPE", "FAST_CKPT_CONFIG"])
def test_a_bad_setting_fails_even_without_a_path(monkeypatch, variable):
    monkeypatch.setenv(variable, "perhaps")
    verdict = text(status=1).splitlines()[-1]
    assert verdict.startswith("A save would fail") and "perhaps" in verdict


def test_storage_is_still_tried_after_a_bad_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("FAST_CKPT_KEEP", "perhaps")
    found = report(tmp_path, status=1)
    assert "locks" in checks(found, True) and checks(found, None) == {"save and load"}
    assert not os.listdir(tmp_path)


def test_a_bad_backend_only_warns_as_in_a_job_also_on_another_rank(monkeypatch):
    monkeypatch.setenv("FAST_CKPT_BACKEND", "perhaps")
    monkeypatch.setenv("RANK", "3")
    assert "Choosing the backend automatically" in text()
