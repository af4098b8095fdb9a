"""Versions of megatron-core that were not tested, or do not fit."""

import runpy

import megatron.core
import pytest
from megatron.core.dist_checkpointing.strategies import torch as stock

from megatron_plugin import FastCkptError


def import_again():
    return runpy.run_module("megatron_plugin.mcore.compat")


def test_a_newer_version_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(megatron.core, "__version__", "0.22.0rc1")
    import_again()
    assert "0.22.0rc1 is newer than any" in caplog.text


def test_an_older_version_is_an_error(monkeypatch):
    monkeypatch.setattr(megatron.core, "__version__", "0.14.0")
    with pytest.raises(FastCkptError, match=r"does not fit megatron-core 0\.14\.0"):
        import_again()


def test_a_missing_name_is_an_error_that_names_it(monkeypatch):
    monkeypatch.delattr(stock, "MCoreSavePlanner")
    with pytest.raises(FastCkptError, match=r"does not fit.*MCoreSavePlanner"):
        import_again()
