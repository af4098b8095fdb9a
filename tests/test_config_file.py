import json

import pytest

from megatron_plugin import FastCkptConfig
from megatron_plugin.errors import ConfigError
from megatron_plugin.util import notices

YAML = "# tuned\nbackend: direct\nwriters: 10\nblock_size: 8MiB\nfallback: off\n"
JSON = json.dumps({"backend": "direct", "writers": 10, "block_size": 8 << 20, "fallback": False}, indent=2)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "_given", set())

    def load(content):
        path = tmp_path / "settings.cfg"
        text = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setenv("FAST_CKPT_CONFIG", str(path))
        return FastCkptConfig()

    return load


@pytest.mark.parametrize("text", [YAML, JSON], ids=["yaml", "json"])
@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda text: text, id="plain"),
        pytest.param(lambda text: text.encode("utf-8-sig"), id="bom"),
        pytest.param(lambda text: text.encode("utf-16"), id="utf-16"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: text.replace("10", '"10"'), id="quoted-number"),
        pytest.param(lambda text: text.replace("10", "010"), id="leading-zero"),
        pytest.param(lambda text: text.replace("  ", "\t"), id="tabs"),
        pytest.param(lambda text: text.replace(": ", ":\xa0"), id="no-break-space"),
        pytest.param(lambda text: f"# a comment\n{text}", id="comment"),
        pytest.param(lambda text: text.upper(), id="upper-case"),
        pytest.param(lambda text: text.replace("block_size", "block-size"), id="dash"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, text, saved):
    expected = FastCkptConfig(backend="direct", writers=10, block_size=8 << 20, fallback=False)
    assert load(saved(text)) == expected


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "{}", "writers:\n", "aio:\n", "aio: {}"])
def test_a_file_may_set_nothing(load, text):
    expected = FastCkptConfig()
    assert load(text) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("writer: 4", "unknown setting writer='4'.*nearest valid name is writers"),
        ("writers: four", "bad value writers='four'"),
        ("writers: 4\nWriters: 8", "sets writers twice"),
        ('{"writers": 4, "writers": 8}', "sets writers twice"),
        ("writers=4", "must hold `name: value` lines"),
        ("- writers: 4", "must hold `name: value` lines"),
        ('{"writers": 4', "neither JSON nor YAML: as JSON, Expecting"),
        ("writers: 4\n```", "neither JSON nor YAML: .* at line 2, column 1: ```$"),
        ('// tuned\n{\n  "writers": 4\n}', "a comment starts with #, not //"),
        ("aio:\n\tqueue_depth: 4", r"character '\\t'.* at line 2"),
        ("a: &a [*a]", "an alias contains itself"),
        (b"log_file: caf\xe9", "UTF-8"),
        ("fast_ckpt: {writers: 4}\nwriters: 8", "sets writers twice"),
        ("fast_ckpt: on", "FAST_CKPT=1 turns the plugin on"),
        ("checkpoint: {writers: 4}", "unknown block checkpoint.*or in a fast_ckpt block"),
        ("aio: 4", "expected keys such as"),
        ("aio: {queue_dept: 4}", "queue_dept='4' in the aio block.*nearest valid name is queue_depth"),
        ("aio: {thread_count: 0}", "bad value thread_count='0' in the aio block"),
        ("aio: {block_size: 512}", "bad value block_size='512' in the aio block"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, content, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load(content)
    assert "settings.cfg" in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        "fast_ckpt:\n  writers: 4\n  aio: {block_size: 1m}\n",
        {"fast-ckpt": {"writers": 4}, "aio": {"block_size": "1m"}},
    ],
)
def test_the_settings_may_stand_in_a_block(load, content):
    config = load(content)
    assert (config.writers, config.block_size) == (4, 1 << 20)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("$SCRATCH/ckpt", "/s/ckpt"),
        ("${SCRATCH}2/ckpt", "/s2/ckpt"),
        ("${SCRATCH:-/tmp}/${NOT_SET:-ckpt}", "/s/ckpt"),
        ("/a$$SCRATCH/b$/$1", "/a$SCRATCH/b$/$1"),
    ],
)
def test_variables_in_a_path_are_expanded(load, monkeypatch, typed, meant):
    monkeypatch.setenv("SCRATCH", "/s")
    config = load(f"local_dir: {typed}\nlog_file: {typed}")
    assert config.local_dir == config.log_file == meant


@pytest.mark.parametrize("name", ["NOT_SET", "EMPTY"])
def test_a_variable_without_a_value_is_an_error(load, monkeypatch, name):
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(ConfigError, match=rf"local_dir=.*settings\.cfg.*variable {name} is empty or not set"):
        load(f"local_dir: ${name}/ckpt")


def test_an_alias_repeats_a_value(load):
    config = load("writers: &n 4\nfiles_per_rank: *n\n" + "# a comment\n" * 5000)
    assert (config.writers, config.files_per_rank) == (4, 4)


def test_the_null_device_sets_nothing(monkeypatch):
    expected = FastCkptConfig()
    monkeypatch.setenv("FAST_CKPT_CONFIG", "/dev/null")
    assert FastCkptConfig() == expected


def test_a_missing_file_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(tmp_path / "gone.yaml"))
    with pytest.raises(ConfigError, match=r"gone\.yaml: ENOENT"):
        FastCkptConfig()


@pytest.mark.parametrize(
    ("aio", "writers", "warning"),
    [
        ({"queue_depth": 4, "intra_op_parallelism": 3}, 12, None),
        ({"queue_depth": 32}, 32, None),
        ({"intra_op_parallelism": 2}, 16, None),
        ({"queue_depth": "auto"}, None, None),
        ({"queue_depth": 4, "thread_count": 3}, 12, "deprecated: rename it to intra_op_parallelism"),
        ({"thread_count": 3, "intra_op_parallelism": 2}, 16, "its new name, wins"),
        ({"queue_depth": 128, "intra_op_parallelism": 16}, 1024, "is 2048"),
        ({"single_submit": False, "overlap_events": True, "use_gds": False}, None, "overlap_events, use_gds"),
    ],
)
def test_an_aio_block_keeps_as_many_writes_in_flight_as_deepspeed(load, caplog, aio, writers, warning):
    config = load({"aio": {"block_size": 262144, **aio}})
    assert (config.block_size, config.writers, config.intra_op_parallelism) == (262144, writers, None)
    assert warning in caplog.text if warning else not caplog.text


def test_our_own_names_override_the_aio_block_and_say_so(load, caplog):
    config = load("writers: 2\naio:\n  queue_depth: 32\n  block_size: 1048576\n")
    assert (config.writers, config.block_size) == (2, 1 << 20)
    assert "overrides the 32 of its aio block" in caplog.text
