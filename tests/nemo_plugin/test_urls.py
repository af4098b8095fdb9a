"""NeMo 2 passes `msc://` paths on to Megatron, and lists and deletes there with a client of its own."""

import contextlib
from types import SimpleNamespace

import pytest

from megatron_plugin import FastCkptConfig
from megatron_plugin.mcore import compat
from megatron_plugin.timing.clock import Clock

pytestmark = pytest.mark.nemo3


def test_megatron_itself_saves_to_a_url_that_has_a_store(monkeypatch):
    from nemo_plugin import megatron_io, nemo_hooks

    url, saved = "s3://bucket/step=1/weights", []
    monkeypatch.setattr("megatron_plugin.saving.serving.store_at", lambda *_: SimpleNamespace(path=url))
    monkeypatch.setattr(nemo_hooks, "drops_suffix", lambda strategy: True)
    monkeypatch.setattr(compat, "stock_save", lambda state, directory, *_, **__: saved.append(directory))
    saver = megatron_io.MegatronIO(SimpleNamespace(global_step=1, strategy=None), Clock(FastCkptConfig()))
    step = contextlib.nullcontext(SimpleNamespace(is_local=False))
    monkeypatch.setattr(saver, "step", lambda location: step)  # A real one would log to the bucket.
    saver._save({}, url, None, async_sharded_save=True)
    assert saved == [url]
