"""Megatron's real `pretrain()` on two ranks, with its run in a bucket."""

import json

import pytest

from megatron_plugin.cli import main
from tests.support.buckets import SECRET_KEY
from tests.support.pretrain import TEXT_TRACKER, ranks_that_wrote_with_our_writer
from tests.training.conftest import ASYNC, DATA_PARALLEL

pytestmark = [pytest.mark.training, pytest.mark.cloud]


@pytest.fixture
def train(pretrain, bucket, tmp_path):
    def train(name, arguments="", variables=None, run="a run+é", **options):
        places = f"--save '{bucket.url}/{run}' --load '{bucket.url}/{run}'"
        arguments = f"{DATA_PARALLEL} --fast-ckpt {places} {arguments}"
        return pretrain(tmp_path / name, arguments, variables=bucket.variables | (variables or {}), **options)

    return train


def steps(bucket):
    return sorted({int(key.split("/")[1][5:]) for key in bucket.listing("a run+é/iter_")})


def small_files(checkpoint):
    return {path.name for path in checkpoint.rglob("*") if path.is_file() and path.suffix != ".distcp"}


def later_than(step, run):
    return {n: loss for n, loss in run.losses.items() if n > step}


@pytest.mark.parametrize("mode", ["", ASYNC], ids=["sync", "async"])
def test_it_saves_resumes_and_reports_and_stock_resumes_from_a_download(
    train, pretrain, stock_run, bucket, tmp_path, capsys, mode
):
    first = train("first", f"{mode} --exit-interval 3").succeeded()
    second = train("second", f"{mode} --use-checkpoint-args", hold_storage=bool(mode)).succeeded()
    assert first.losses | second.losses == stock_run.losses and min(second.losses) == 4
    assert (first.saved_steps, second.saved_steps, steps(bucket)) == ([3], [6, 7], [3, 6, 7])
    assert not bucket.uploads() and not [key for key in bucket.listing() if "fast-ckpt" in key]

    copy = bucket.download("a run+é", tmp_path / "copy")
    assert small_files(copy / "iter_0000003") == small_files(stock_run.checkpoint(3))
    assert ranks_that_wrote_with_our_writer(copy / "iter_0000003") == {0, 1}
    assert (copy / TEXT_TRACKER).read_text() == "7"
    stock = pretrain.resume_with_stock(copy, tmp_path / "stock", 3, DATA_PARALLEL)
    assert stock.losses == later_than(3, stock_run)

    assert main(["report", f"{bucket.url}/a run+é", "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["runs"]
    assert (report["saves"], report["backend"], report["asynchronous"]) == (3, "object", bool(mode))


def test_a_damaged_and_a_missing_object_fall_back_and_keep_deletes(train, stock_run, bucket):
    bucket.upload(stock_run.checkpoints, "a run+é")
    flipped, missing = (bucket.listing(f"a run+é/iter_000000{step}/__")[0] for step in (7, 6))
    content = bucket.get(flipped)
    bucket.put(
        flipped, content[: len(content) // 4] + bytes(byte ^ 1 for byte in content[len(content) // 4 :])
    )
    bucket.delete(missing)
    run = train("resumed", "--fast-ckpt-keep 2 --save-interval 1").succeeded()
    assert run.losses == later_than(3, stock_run)
    (alert,) = run.wandb.alerts
    assert alert.title == "Fell back to the newest whole checkpoint" and "is missing" in alert.text
    assert steps(bucket) == [6, 7]


def test_megatrons_own_retention_and_non_persistent_saves_work_there(train, bucket):
    more = "--save-interval 2 --save-retain-interval 4 --non-persistent-save-interval 1"
    more += " --non-persistent-ckpt-type global"
    train("job", more).succeeded()
    assert steps(bucket) == [4, 7]
    assert (
        1
        <= len([key for key in bucket.listing("a run+é/non_persistent/") if key.endswith("/.metadata")])
        <= 2
    )


def test_the_local_tier_stands_in_front_of_it(train, stock_run, tmp_path):
    tier = f"--fast-ckpt-local-dir {tmp_path / 'local'} --fast-ckpt-local-interval 1"
    assert train("killed", tier, kill_at_step=6).statuses == [-9, -9]
    assert train("resumed", tier).succeeded().losses == later_than(5, stock_run)


@pytest.mark.parametrize(
    ("variables", "arguments", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET_KEY}-not"}, "", "the credentials were refused"),
        ({}, "--save s3://no-such-bucket/run", "there is no such bucket"),
        ({}, "--save '' --load s3://no-such-bucket/run", "there is no such bucket"),
        ({}, "--fast-ckpt-backend stock", "not with backend=stock"),
    ],
)
def test_what_would_fail_the_first_save_fails_before_the_first_step(train, variables, arguments, cause):
    run = train("job", arguments, variables)
    assert all(run.statuses) and all(cause in output for output in run.outputs)
    assert "lm loss" not in run.output and SECRET_KEY not in run.output
