"""A config file or a log of absurd size or nesting is refused, naming the limit."""

import os

import pytest

from megatron_plugin.format.run_config import why_unparsable
from tests.fuzz import readers, samples
from tests.fuzz.samples import log_line

LAUGHS = b"[&n0 x" + b"".join(b", &n%d [%s]" % (n + 1, b"*n%d," % n * 10) for n in range(12)) + b"]"
CONFIGS = {
    "aliases in a value": (b"writers: " + LAUGHS, "limit of 10,000 characters"),
    "aliases in a name": (b"? " + LAUGHS + b"\n: 1", "limit of 10,000 characters"),
    "alias of a long text": (b"writers: [&a " + b"x" * 500_000 + b", *a" * 3000 + b"]", "limit of 10,000"),
    "alias in itself": (b"aio: &a {queue_depth: *a}", "limit of 20 levels"),
    "deep JSON": (b'{"writers": ' + b"[" * 500_000, "limit of 20 levels"),
    "less deep JSON": (b'{"writers": ' + b"[" * 50 + b"]" * 50 + b"}", "limit of 20 levels"),
    "deep YAML": (b"writers: " + b"[" * 500_000, "limit of 20 levels"),
    "wide YAML": (b"writers: [" + b"1," * 500_000 + b"]", "limit of 10,000 characters"),
    "long file": (b"#" * (2 << 20), "limit of 1 MiB"),
    "long name": (b'{"' + b"w" * 500_000 + b'": 1}', "limit of 10,000 characters"),
    "long number": (b"block_size: " + b"1" * 500_000 + b"x", "limit of 10,000 characters"),
    "huge count": (b"files_per_rank: " + b"9" * 4000, "limit of 2^63"),
    "huge size": (b"staging_limit: " + b"9" * 400 + b"t", "limit of 2^63"),
    "huge duration": (b"timeout: " + b"9" * 308 + b"d", "limit of 2^63"),
    "not a number": (b'{"cpu_fraction": NaN}', "bad value cpu_fraction=nan"),
    "infinity": (b'{"timeout": Infinity}', "bad value timeout=inf"),
    "huge escape": (b'log_file: "\\UFFFFFFFF"', "cannot read the config file"),
}
LINES = {
    "deep": (b"[" * 500_000, "nested beyond the limit"),
    "huge number": (log_line(bytes=10**400), "its bytes is 1000"),
    "not a number": (log_line(blocked_s=float("nan")), "its blocked_s is nan"),
    "infinity": (log_line(time=float("inf")), "its time is inf"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_an_absurd_config_file_is_refused(refusal, name):
    content, limit = CONFIGS[name]
    assert limit in refusal(readers.config, content)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param(b"a: " + b"[" * 5_000_000, "nest", id="brackets"),
        pytest.param(b"a:\n" + b"- " * 5_000_000, "limit of 100 levels", id="dashes"),
        pytest.param(b"a: *b", "anchor", id="alias without anchor"),
        pytest.param(b"a: 1\n---\nb: 2", "one mapping", id="two documents"),
        pytest.param(b"", "one mapping", id="empty"),
        pytest.param(b"a: \xff\0", "not YAML", id="binary"),
    ],
)
def test_an_absurd_run_config_is_refused(tmp_path, content, reason):
    assert reason in readers.capped(tmp_path, why_unparsable, content)


def test_the_aliases_of_a_run_config_are_not_expanded(tmp_path):
    assert readers.capped(tmp_path, why_unparsable, b"a: " + LAUGHS) is None


@pytest.mark.parametrize("name", LINES)
def test_an_absurd_log_line_is_left_out(tmp_path, name):
    line, limit = LINES[name]
    report = readers.capped(tmp_path, readers.log, samples.LOG + line)
    assert "Line 6 of the log was left out" in report and limit in report


def test_a_very_long_line_is_left_out(tmp_path):
    assert "limit of 1 MiB" in readers.capped(tmp_path, readers.log, samples.LOG + b"[" + b"[]," * 20_000_000)


def test_a_value_nested_almost_too_deeply_is_left_out(refusal):
    lines = [b'{"format": %s%s}\n' % (b"[" * depth, b"]" * depth) for depth in range(700, 1000)]
    assert refusal(readers.log, samples.LOG + b"".join(lines)) == "read"


def test_a_long_text_is_shown_in_part(tmp_path):
    assert len(readers.capped(tmp_path, readers.log, log_line(backend="b" * 500_000))) < 100_000


def test_the_zeros_of_a_crash_do_not_count_towards_a_line(tmp_path):
    assert "left out" not in readers.capped(tmp_path, readers.log, bytes(4 << 20) + samples.LOG)


def test_a_log_of_very_many_lines_is_refused(refusal):
    assert "limit of 1,000,000 lines" in refusal(readers.log, b"x\n" * 20_000_000)


def test_a_log_of_very_many_backends_is_refused(refusal):
    lines = b"".join(log_line(attempt=str(n), backend=str(n)) for n in range(3000))
    assert "limit of 32 ways" in refusal(readers.log, lines)


@pytest.mark.parametrize(
    ("reader", "cause"), [(readers.config, "not a regular file"), (readers.log, "limit of 256 MiB")]
)
def test_an_endless_file_is_refused(refusal, reader, cause):
    assert cause in refusal(reader, "/dev/zero")


@pytest.mark.parametrize(
    ("reader", "cause"), [(readers.config, "not a regular file"), (readers.log, "no checkpoint events")]
)
def test_a_pipe_without_a_writer_is_refused(refusal, tmp_path, reader, cause):
    os.mkfifo(tmp_path / "pipe")
    assert cause in refusal(reader, tmp_path / "pipe")


def test_a_log_may_come_through_a_pipe(refusal):
    out, into = os.pipe()
    with open(out, "rb"):
        with open(into, "wb") as pipe:
            pipe.write(samples.LOG)
        assert refusal(readers.log, f"/dev/fd/{out}") == "read"
