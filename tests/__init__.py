"""The tests mirror the packages, and inject faults at the file layer.

Mark a test with the framework that it needs: pyproject.toml lists the markers. Without that framework the
test is deselected. `pytest --require MARKER` fails if no test of that marker ran, or if any was skipped.

- `adapters` is one contract that every adapter must meet. A driver for each trainer launches its real jobs.
- `run/test_state_machine.py` and `runs/test_tracker_histories.py` hold resumes to a model, through kills,
  damage and rollbacks. `RUN_HISTORIES` sets the length of both.
- `released` has files and names from each release, which must keep working.
- `fuzz` gives each parser absurd and damaged inputs, with 1 GiB of memory and 10 s of CPU time for each.
- `clients` starts other trainers from scripts that never import this package. Ray probes an outside address
  when it starts, so its tests run under `unshare -Urn`, and need `ip` and user namespaces.
- `test_manual.py` checks the manual's links, and that a test runs each block of the README and the recipes.

These helpers are shared:

- `support/interrupts.py` raises `KeyboardInterrupt` at a sample of the lines that a save runs, and with
  `INTERRUPTS=all` at every one.
- The `bucket` fixture gives a new bucket on the test run's own MinIO, and `support/proxy.py` adds faults.
  Mark such a test `cloud`, because `make test` has no server.
- `support/pretrain.py` runs Megatron's real `pretrain()` on two ranks, and `training/probes.py` holds its
  faults. `nemo_plugin/runs.py` does the same for NeMo and Bridge.
- `support/held_storage.py` holds each fsync, rename and bucket request until training has polled again, so
  that a poll which waits for storage fails its test.
- `support/wandb_file.py` reads an offline run's rows, config, summary and alerts.
- Reflinks are imitated by copying. With `TEST_REFLINKS` set to a directory on XFS or Btrfs, those tests
  also run there.
"""
