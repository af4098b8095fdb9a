"""DCP's Hugging Face storage writer under the switch."""

import contextlib
import json
from pathlib import Path

from safetensors import safe_open

from tests.nemo_plugin.runs import Run, Runner


def contents(run: Run) -> dict[str, object]:
    """The library orders a header's metadata anew in each process."""
    found: dict[str, object] = {}
    for path in (run.succeeded().checkpoints / "step-5").rglob("*.*"):
        if path.suffix == ".json":
            found[path.name] = json.loads(path.read_text())
            continue
        with safe_open(path, "pt") as file:
            metadata = {
                key: json.loads(text) if text[0] == "{" else text
                for key, text in (file.metadata() or {}).items()
            }
            found[path.name] = metadata, {key: file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118
    return found


def test_it_gets_the_same_files_from_our_writer(tmp_path: Path) -> None:
    with contextlib.closing(Runner("tests.switch.hugging_face_jobs")) as jobs:
        for ranks in (1, 2):
            options = {"job": "save_and_load", "plugin": False, "ranks": ranks, "distributed": ranks > 1}
            theirs = jobs(tmp_path / f"stock{ranks}", **options)
            ours = jobs(tmp_path / f"ours{ranks}", variables={"FAST_CKPT": "1"}, **options)
            assert contents(ours) == contents(theirs)
            (record,) = ours.log("save")
            written = (ours.checkpoints / "step-5").rglob("shard-*" if ranks > 1 else "*.safetensors")
            assert record["backend"] != "stock" and record["step"] == 5
            assert record["bytes"] == sum(path.stat().st_size for path in written)
