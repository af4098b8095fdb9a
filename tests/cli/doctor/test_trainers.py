"""`doctor` with no trainer, and with trainers that don't fit, don't import, crash or hang."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from megatron_plugin.cli.doctor.catalog import GETS, TRAINERS
from tests.support.doctor import checks, report, statuses, text

ROOT = Path(__file__).parents[3]
READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with these modules before all others."""

    def install(**modules):
        for name, code in modules.items():
            (package := tmp_path.joinpath(*name.split("__"))).mkdir()
            (package / "__init__.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def python_without_trainers(directory):
    venv.create(directory, symlinks=True)
    (packages,) = directory.glob("lib/*/site-packages")
    hidden = {trainer.package.partition(".")[0] for trainer in TRAINERS} - {"torch"}
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name not in hidden:
            (packages / entry.name).symlink_to(entry)
    return directory / "bin/python"


def test_the_whole_command_with_no_trainer_on_a_read_only_mount(tmp_path):
    for name in ("mount", "temporary"):
        (tmp_path / name).mkdir()
    doctor = [python_without_trainers(tmp_path / "venv"), "-m", "megatron_plugin.cli", "doctor", "--json"]
    done = subprocess.run(
        ["unshare", "-Urm", "sh", "-c", READ_ONLY, tmp_path / "mount", *doctor, tmp_path / "mount/run"],
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "temporary"), "FAST_CKPT": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "")
    found = json.loads(done.stdout)
    assert statuses(found) == {"PyTorch DCP": "fits"} and found["environment"]["variable_works"]
    assert checks(found, False) == {"permissions"} and "EROFS" in found["failures"][0]
    assert not os.listdir(tmp_path / "temporary")


def test_a_python_that_skips_the_pth_file_is_told_so(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    assert "FAST_CKPT=1 does nothing in this Python" in text()


def test_a_release_that_fails_the_adapters_check_does_not_fit(install):
    methods = ("_configure_checkpointing", "save_checkpoint", "load_checkpoint")
    engine = "class DeepSpeedEngine:\n" + "".join(f"    def {name}(self): ...\n" for name in methods)
    install(deepspeed="__version__ = '99'", deepspeed__runtime="", deepspeed__runtime__engine=engine)
    (found,) = report(of=["DeepSpeed"])["trainers"]
    assert (found["status"], found["version"], found["gets"]) == ("does not fit", "99", None)
    assert re.search("has no DeepSpeedEngine._write_latest_tag.* no fallback", found["notes"][0])


def test_a_release_with_another_layout_does_not_fit(install):
    install(deepspeed="")
    assert re.search("does not fit.*has no deepspeed.runtime.engine", text(of=["DeepSpeed"]))


def test_an_import_that_raises_is_quoted_without_secrets_or_escapes(install, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    install(verl="import os; raise OSError('\\x1b[2J refused ' + os.environ['HF_TOKEN'])")
    shown = text(of=["verl"])
    assert "does not import" in shown and r"OSError: \x1b[2J refused ***" in shown


def test_an_import_that_crashes_spares_the_other_trainers(install):
    install(deepspeed="import os; print('no driver', flush=True); os.kill(os.getpid(), 9)", verl="exit(3)")
    found = report(of=["DeepSpeed", "verl"])
    assert statuses(found) == {"DeepSpeed": "crashes", "verl": "does not import"}
    assert re.search("signal 9 .* while importing deepspeed.*no driver", str(found["trainers"][0]["notes"]))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_an_import_that_hangs_is_ended_with_what_it_started(install, tmp_path):
    start = "import subprocess; child = subprocess.Popen(['sleep', '600'])"
    install(
        verl=f"{start}; print(child.pid, file=open({str(tmp_path / 'pid')!r}, 'w'), flush=True); child.wait()"
    )
    (found,) = report("--timeout=3", of=["verl"])["trainers"]
    assert found["status"] == "hangs" and "still importing verl after 3 s" in found["notes"][0]
    deadline = time.monotonic() + 30
    while is_running(int((tmp_path / "pid").read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_directory_named_like_a_trainer_is_none(tmp_path, monkeypatch):
    (tmp_path / "verl").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert statuses(report(of=["verl"])) == {}


def test_what_each_trainer_gets_is_what_the_docs_say():
    section = (ROOT / "docs/trainers.md").read_text().split("## What each trainer gets")[1].split("\n## ")[0]
    plain = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", section).replace("`", "")
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in plain.splitlines() if line[:2] == "| "
    ]
    assert {name.split(",")[0]: tuple(gets) for name, *gets in rows[1:]} == GETS
    for trainer in TRAINERS:
        named = [gets for names, *gets in rows if trainer.name.removeprefix("Megatron ") in names.split(", ")]
        assert list(trainer.gets) == (named or [rows[-1][1:]])[0], trainer.name


def test_every_framework_that_the_switch_patches_is_known():
    code = "from megatron_plugin import switch; switch.install(); print(*switch.routed_modules())"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    unknown = [name for name in modules if not name.startswith(tuple(f"{t.package}." for t in TRAINERS))]
    assert {name.partition(".")[0] for name in unknown} == {"safetensors", "lightning_fabric"}
