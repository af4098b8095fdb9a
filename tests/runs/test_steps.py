import pytest

from megatron_plugin.switch import saves


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/r/tmp_step_170/policy/weights/iter_0000000", (170, "/r")),
        ("/r/checkpoint-500/iter_0000500", (500, "/r")),
        ("/r/checkpoint-500/global_step500", (500, "/r")),
        ("/r/epoch_0_step_2/optim", (2, "/r")),
        ("/r/epoch=3-step=100.ckpt", (100, "/r")),
        ("/r/epoch=3-step=100-v1.ckpt", (100, "/r")),
        ("/r/step-100.ckpt", (100, "/r")),
        ("/r/gpt--val_loss=0.12-step=99-consumed_samples=800.0-last/weights", (99, "/r")),
        ("s3://b/r/step_170/policy/weights/iter_0000000", (170, "s3://b/r")),
        ("/r/checkpoint-500/continued/iter_0000010", (10, "/r/checkpoint-500/continued")),
        ("/r/checkpoint-500/iter_0000010", (10, "/r/checkpoint-500")),
        ("/r/iter_0000000", (0, "/r")),
        ("/warmup_step=100/last.ckpt", (None, "/warmup_step=100")),
    ],
)
def test_a_path_names_the_trainers_own_step_and_its_run(path, expected):
    assert saves.step_and_run(path) == expected
