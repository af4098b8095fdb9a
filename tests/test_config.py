import dataclasses
import pickle
from pathlib import Path

import pytest

from megatron_plugin import FastCkptConfig
from megatron_plugin.config import SETTINGS
from megatron_plugin.errors import ConfigError
from megatron_plugin.util import notices

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _warn_again(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *(("block_size", text, 8 * MIB) for text in ("8MiB", "8 MB", "8m", " 8 mib ", "8192k", "8388608")),
        ("block_size", 8.0 * MIB, 8 * MIB),
        ("block_size", ".5M", MIB // 2),
        ("staging_limit", "1.5 GB", 1536 * MIB),
        *(("timeout", text, 90) for text in (90, "90", "90s", "1.5 MIN", "90000ms", "0.025h")),
        *(("timeout", text, 5400) for text in ("1h30m", "1 h 30 min", "01:30:00", "1:30:00", "1h29m60s")),
        ("timeout", "1-00:00:05", 86405),
        *(("writers", text, 10) for text in (10, "10", "010", "+10", 10.0)),
        *(("cpu_fraction", text, 0.25) for text in (0.25, ".25", "25%", "25 %")),
        *(("fallback", text, False) for text in (False, "OFF", "no", "0", "False")),
        *(("keep_staging", text, True) for text in (True, "On", "yes", 1)),
        ("backend", " Direct ", "direct"),
        ("keep", "off", None),
        ("keep", "3", 3),
        ("writers", "AUTO", None),
        ("log_file", Path("$logs"), "$logs"),
        ("log_file", Path("logs/Saves.jsonl"), "logs/Saves.jsonl"),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, meant):
    assert getattr(FastCkptConfig(**{name: typed}), name) == meant


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("block_size", text) for text in ("8", "2GiB", "8 parsecs", "-8m", "1,5m", "", "9" * 400 + "m")),
        *(("writers", text) for text in (0, -1, 2.5, "many", True, 1025, [4])),
        *(("timeout", text) for text in (0, "soon", "1:30", "nan", "inf", "9" * 400)),
        *(("timeout", text) for text in ("1h30", "30m1h", "1m1m", "1h 2 weeks", "00:00:00", "00:61:00")),
        *(("log_file", text) for text in ("${oc.env:HOME}/log", "$(pwd)/log", "${HOME/log", "\ud800")),
        *(("cpu_fraction", text) for text in (0, 1.5, "50", "nan")),
        ("staging_limit", "1000000.5"),
        ("fallback", "maybe"),
        ("keep", 0),
        ("log_file", 3),
    ],
)
def test_a_bad_value_is_named_with_its_key(name, typed):
    with pytest.raises(ConfigError) as caught:
        FastCkptConfig(**{name: typed})
    assert f"{name}={typed!r}: expected " in str(caught.value)


def test_a_misspelling_gets_the_nearest_name(monkeypatch):
    with pytest.raises(ConfigError, match=r"writres=4.*nearest valid name is writers"):
        FastCkptConfig(writres=4)
    with pytest.raises(ConfigError, match=r"backend='bufered'.*nearest is buffered"):
        FastCkptConfig(backend="bufered")
    monkeypatch.setenv("FAST_CKPT_BLOCKSIZE", "8m")
    with pytest.raises(ConfigError, match=r"FAST_CKPT_BLOCKSIZE='8m'.*name is FAST_CKPT_BLOCK_SIZE"):
        FastCkptConfig()


def test_an_argument_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("writers: 1\nkeep: 1\nfiles_per_rank: 1\ntimeout: 1\nbackend: stock\n")
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(tmp_path / "c.yaml"))
    monkeypatch.setenv("FAST_CKPT_WRITERS", "2")
    monkeypatch.setenv("FAST_CKPT_KEEP", "2")
    monkeypatch.setenv("FAST_CKPT_TIMEOUT", " ")
    config = FastCkptConfig(writers=3, keep=None, backend="auto")
    assert (config.writers, config.keep, config.files_per_rank, config.timeout) == (3, 2, 1, 1)
    assert (config.backend, config.cpu_fraction) == ("auto", 0.5)


def test_a_bad_variable_stops_except_for_the_backend_which_warns(monkeypatch, caplog):
    monkeypatch.setenv("FAST_CKPT_BACKEND", "gds")
    assert FastCkptConfig().backend == "auto"
    assert "'gds' from FAST_CKPT_BACKEND" in caplog.text
    monkeypatch.setenv("FAST_CKPT_WRITERS", "lots")
    with pytest.raises(ConfigError, match="writers='lots' from FAST_CKPT_WRITERS"):
        FastCkptConfig()


def test_the_staging_limit_must_hold_a_block():
    with pytest.raises(ConfigError, match="less than one block"):
        FastCkptConfig(staging_limit="1m", block_size="2m")


def test_a_config_is_a_value():
    config = FastCkptConfig(writers=4, block_size="8m", keep_staging=False, timeout="1ms")
    assert pickle.loads(pickle.dumps(config)) == config
    assert {config} == {FastCkptConfig(**dataclasses.asdict(config))}


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert [name for name in SETTINGS if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(("given", "meant"), [("ON", "on"), (True, "on"), ("0", "off"), ("auto", "auto")])
def test_asynchronous_is_auto_on_or_off(given, meant):
    assert FastCkptConfig(asynchronous=given).asynchronous == meant
    with pytest.raises(ConfigError, match="expected auto, on or off"):
        FastCkptConfig(asynchronous="later")
