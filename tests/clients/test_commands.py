"""The commands on torchtitan's checkpoints."""

import pytest

from tests.clients.jobs import OFF, ON, launch
from tests.support.commands import (
    command,
    differences,
    expected_differences,
    files_in,
    report,
    safetensors_in,
    stock_keys,
    stock_tensors,
)
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("variables", [ON, OFF], ids=["ours", "stock"])
def test_each_command_agrees_with_the_stock_loader(tmp_path, variables):
    run = launch("torchtitan_job.py", tmp_path / "checkpoint", "save", variables=variables).run
    first, last = run / "step-10", run / "step-20"
    assert len(report("verify", "--finite", run)["checkpoints"]) == 2
    old, new = stock_tensors(first), stock_tensors(last)
    assert differences(report("diff", first, last, status=1)) == expected_differences(old, new)
    command("export", last, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(last)

    left_out = report("export", last, tmp_path / "weights", "--weights-only")["left_out"]
    assert left_out == ["lr_scheduler", "optimizer", "train_state"]
    weights = {key: tensor for key, tensor in new.items() if key.partition(".")[0] not in left_out}
    assert weights and stock_keys(tmp_path / "weights") == weights.keys()
    assert_same_bits(stock_tensors(tmp_path / "weights"), weights)
    command("export", last, tmp_path / "whole", "--weights-only", "--format=safetensors")
    assert_same_bits(safetensors_in(tmp_path / "whole"), weights)
