"""Megatron's real `pretrain()` on three nodes, killed at step 17 with a shared checkpoint at 10."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.faults import flip_bit
from tests.support.nodes import copies_of_files, local_steps
from tests.support.pretrain import TEXT_TRACKER, Pretrain, Run, json_lines
from tests.training.conftest import ASYNC, DATA_PARALLEL

pytestmark = pytest.mark.training

JOB = f"{DATA_PARALLEL} --global-batch-size 6 --train-iters 19 --save-interval 10"


@dataclass
class Cluster:
    pretrain: Pretrain
    home: Path
    arguments: str

    def disk(self, name: str) -> Path:
        return self.home / "disks" / name

    def train(self, nodes: str = "abc", arguments: str = "", **faults: object) -> Run:
        """One rank for each letter."""
        tier = f"--fast-ckpt --fast-ckpt-local-dir {self.home / 'local'} --fast-ckpt-local-interval 2"
        shutil.rmtree(self.home / "job/wandb", ignore_errors=True)
        disks = [(str(self.disk(name)), str(self.home / "local")) for name in nodes]
        return self.pretrain(self.home / "job", f"{self.arguments} {tier} {arguments}", nodes=disks, **faults)

    def reset(self) -> "Cluster":
        """To the moment of the kill. The run's path is part of its identity, so it is restored in place."""
        for name in ("disks", "job"):
            shutil.rmtree(self.home / name)
            shutil.copytree(self.home / "killed" / name, self.home / name, symlinks=True)
        return self

    def killed_at(self, step: int, nodes: str = "abc", **faults: object) -> "Cluster":
        assert self.train(nodes, kill_at_step=step, **faults).statuses == [-9] * len(nodes)
        for name in ("disks", "job"):
            logs = shutil.ignore_patterns("wandb*")
            shutil.copytree(self.home / name, self.home / "killed" / name, symlinks=True, ignore=logs)
        return self


@pytest.fixture(scope="module")
def unbroken(pretrain: Pretrain, tmp_path_factory: pytest.TempPathFactory) -> dict[int, float]:
    return pretrain(tmp_path_factory.mktemp("unbroken"), JOB, plugin=False, ranks=3).succeeded().losses


@pytest.fixture(scope="module")
def killed(pretrain: Pretrain, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Cluster]:
    return {
        mode: Cluster(pretrain, tmp_path_factory.mktemp(mode), f"{JOB} {flag}").killed_at(
            17, finalize_at_step=13
        )
        for mode, flag in (("sync", ""), ("async", ASYNC))
    }


@pytest.fixture
def cluster(killed: dict[str, Cluster]) -> Cluster:
    return killed["sync"].reset()


def assert_resumed(run: Run, step: int, unbroken: dict[int, float]) -> None:
    assert run.succeeded().losses == {n: loss for n, loss in unbroken.items() if n > step}


@pytest.mark.parametrize(
    ("mode", "lost", "order"),
    [
        *[("sync", "", "abc"), ("sync", "a", "abc"), ("sync", "b", "abc"), ("sync", "c", "abd")],
        *[("sync", "", "cab"), ("async", "", "abc"), ("async", "a", "bca"), ("async", "b", "abc")],
    ],
)
def test_the_job_resumes_from_the_nodes_and_makes_lost_copies_again(
    killed: dict[str, Cluster], unbroken: dict[int, float], mode: str, lost: str, order: str
) -> None:
    cluster = killed[mode].reset()
    newest = max(
        int(path.parent.name[5:]) for path in cluster.home.glob("disks/*/*/*/fast_ckpt_manifest.json")
    )
    assert newest == 16 or (mode == "async" and newest in (12, 14))
    if lost:
        shutil.rmtree(cluster.disk(lost))
        cluster.train(order, kill_at_step=1)
        assert list(copies_of_files(map(cluster.disk, order), newest).values()) == [2] * 3
    run = cluster.train(order)
    assert_resumed(run, newest, unbroken)
    load = run.log("load")[-1]
    assert (load["step"], load["tier"], load["load_steps_spared"]) == (newest, "local", newest - 10)
    assert f"spared {newest - 10} steps" in run.output and not run.wandb.alerts
    assert run.saved_steps == [19] and run.wandb.rows("ckpt/local_replicated_s")[-1]["ckpt/step"] == 18
    assert [local_steps(cluster.disk(name)) for name in order] == [[18]] * 3


def test_local_saves_are_private_logged_apart_and_load_in_stock_once_gathered(
    cluster: Cluster, pretrain: Pretrain, unbroken: dict[int, float], tmp_path: Path
) -> None:
    lines = json_lines(cluster.home / "job/checkpoints/fast_ckpt_log.jsonl")
    assert [(line["step"], line["tier"]) for line in lines if "tier" in line] == [
        (step, "shared" if step == 10 else "local") for step in range(2, 17, 2)
    ]
    assert (cluster.home / "job/checkpoints" / TEXT_TRACKER).read_text() == "10"
    for directory in cluster.home.glob("disks/*/*/iter_0000016"):
        assert not any(path.stat().st_mode & 0o077 for path in (directory.parent, *directory.iterdir()))
        shutil.copytree(directory, tmp_path / "gathered/iter_0000016", dirs_exist_ok=True)
    (tmp_path / "gathered" / TEXT_TRACKER).write_text("16")
    arguments = f"{JOB} --load {tmp_path / 'gathered'} --save ''"
    assert_resumed(
        pretrain(tmp_path / "stock", arguments, plugin=False, hide_plugin=True, ranks=3), 16, unbroken
    )


@pytest.mark.parametrize("lost", ["ab", "bc", "abc"])
def test_with_a_node_and_its_copy_gone_it_resumes_from_shared_storage_and_says_why(
    cluster: Cluster, unbroken: dict[int, float], lost: str
) -> None:
    for name in lost:
        shutil.rmtree(cluster.disk(name))
    assert_resumed(run := cluster.train(), 10, unbroken)
    (alert,) = run.wandb.alerts
    assert (
        "iter_0000010" in alert.text
        and ("no whole copy" if lost == "bc" else "none at all is on a") in alert.text
    )


@pytest.mark.parametrize("name", ["__1_*", ".metadata", "train_state.pt"])
def test_a_damaged_file_is_replaced_by_its_copy(
    cluster: Cluster, unbroken: dict[int, float], name: str
) -> None:
    path, *_ = sorted(cluster.home.glob(f"disks/*/*/iter_0000016/{name}")) or sorted(
        cluster.home.glob("disks/*/*/iter_0000016/common.pt")  # before train_state.pt came
    )
    content = path.read_bytes()
    flip_bit(path, content.index(b"data/0") + 200 if name == "__1_*" else len(content) // 2)
    cluster.train(kill_at_step=1)
    assert [copy.read_bytes() for copy in cluster.home.glob(f"disks/*/*/*/{path.name}")].count(content) >= 2
    assert not path.exists() or path.read_bytes() == content
    assert_resumed(cluster.train(), 16, unbroken)


def test_a_newer_shared_checkpoint_wins(cluster: Cluster, unbroken: dict[int, float]) -> None:
    cluster.train(arguments="--exit-interval 17").succeeded()
    assert local_steps(cluster.disk("a")) == [16]
    assert_resumed(run := cluster.train(), 17, unbroken)
    assert run.log("load")[-1]["tier"] == "shared"


def test_ckpt_step_wins_and_what_lies_past_it_is_never_loaded(
    cluster: Cluster, unbroken: dict[int, float]
) -> None:
    cluster.train("def", "--ckpt-step 10", kill_at_step=2)
    assert local_steps(cluster.disk("a")) == [16]
    for run in (cluster.train, lambda: cluster.reset().train(arguments="--ckpt-step 10")):
        assert_resumed(resumed := run(), 10, unbroken)
        (alert,) = resumed.wandb.alerts
        assert "passed over" in alert.title and "local step 16" in alert.text


def test_a_kill_in_the_final_save_still_ends_with_the_last_step_on_shared_storage(
    cluster: Cluster, unbroken: dict[int, float]
) -> None:
    job = "--train-iters 18 --override-opt_param-scheduler --lr-decay-iters 19"
    assert cluster.train(arguments=job, kill_at_save=18).statuses == [-9] * 3
    run = cluster.train(arguments=job).succeeded()
    assert (run.tracked_step, run.log("load")[-1]["step"]) == (18, 16) and run.losses[18] == unbroken[18]


def test_a_local_step_that_is_the_last_still_leads_to_a_final_save(cluster: Cluster) -> None:
    run = cluster.train(arguments="--train-iters 16 --override-opt_param-scheduler").succeeded()
    (alert,) = run.wandb.alerts
    assert run.tracked_step == 16 and "local step 16 leaves nothing to train" in alert.text


def test_a_job_that_only_evaluates_changes_nothing(cluster: Cluster, unbroken: dict[int, float]) -> None:
    def files() -> dict[Path, bytes]:
        paths = [*cluster.home.glob("disks/**/*"), *cluster.home.glob("job/checkpoints/fast_ckpt_local*")]
        return {path: path.read_bytes() for path in paths if path.is_file()}

    before = files()
    assert cluster.train("abd", "--skip-train").succeeded().output.count("does not train") == 1
    assert files() == before


def test_it_resumes_with_megatrons_integrity_check(pretrain: Pretrain, tmp_path: Path) -> None:
    cluster = Cluster(pretrain, tmp_path, "--verify-integrity").killed_at(6, "ab")
    run = cluster.train("ab").succeeded()
    assert (run.log("load")[-1]["step"], run.tracked_step) == (4, 7) and not run.wandb.alerts


def test_under_the_switch_a_job_that_cannot_have_the_tier_runs_without_it(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    variables = {"FAST_CKPT": "1", "FAST_CKPT_LOCAL_DIR": str(tmp_path / "local")}
    run = pretrain(tmp_path, "--ckpt-format torch", plugin=False, variables=variables).succeeded()
    assert run.tracked_step == 7 and run.output.count("makes no local checkpoints") == 1


def test_a_deleted_runs_checkpoints_are_not_its_successors(
    cluster: Cluster, unbroken: dict[int, float]
) -> None:
    shutil.rmtree(cluster.home / "job")
    assert_resumed(cluster.train(), 0, unbroken)


def test_two_ranks_a_node_with_tensor_parallelism_before_any_shared_save(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    job = f"{DATA_PARALLEL} --tensor-model-parallel-size 2 --save-interval 100 {ASYNC}"
    expected = pretrain(tmp_path / "unbroken", f"{job} --fast-ckpt", ranks=4).succeeded().losses
    cluster = Cluster(pretrain, tmp_path, job).killed_at(7, "aabb")
    shutil.rmtree(cluster.disk("a"))
    run = cluster.train("bbaa").succeeded()
    step = run.log("load")[-1]["step"]
    assert step in (4, 6)
    assert_resumed(run, step, expected)


@pytest.mark.parametrize("mode", ["", ASYNC], ids=["sync", "async"])
def test_a_full_disk_on_a_peer_is_an_alert_and_stops_nothing(
    pretrain: Pretrain, unbroken: dict[int, float], tmp_path: Path, mode: str
) -> None:
    cluster = Cluster(pretrain, tmp_path, f"{JOB} {mode}")
    run = cluster.train(
        arguments="--exit-interval 7", full_at=[1, r"local/.*iter_000000[46]/\.__0_"]
    ).succeeded()
    assert run.losses == {step: unbroken[step] for step in range(1, 8)} and run.saved_steps == [7]
    alerts = [line["text"] for line in run.log("alert") if line["title"] == "Local checkpoint failed"]
    assert len(alerts) == 2 and all("ENOSPC" in text and "b:iter_" in text for text in alerts)
    assert list(copies_of_files(map(cluster.disk, "abc"), 2).values()) == [2] * 3 and not run.log("failure")


def test_a_directory_that_nodes_share_is_refused_at_start_up(pretrain: Pretrain, tmp_path: Path) -> None:
    run = Cluster(pretrain, tmp_path, JOB).train(arguments=f"--fast-ckpt-local-dir {tmp_path / 'shared'}")
    assert all(status == 1 for status in run.statuses) and "lm loss" not in run.output
    assert all("it is shared with" in output for output in run.outputs)
