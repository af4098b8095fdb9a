"""A Ray cluster for one job.

Run it in a network namespace with only `lo`: Ray probes an outside address when it starts.
"""

import contextlib
import json
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray

RANKS = 2


@contextlib.contextmanager
def cluster(variables: str) -> Iterator[str]:
    """Yields a scratch directory. `variables` are the actors', as JSON."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], __doc__
    # A running cluster has none of the driver's variables, but one started here would inherit them.
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("FAST_CKPT")}
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Short, because Ray puts sockets in it.
        ray.init(
            address="local",
            runtime_env={"env_vars": json.loads(variables)},
            num_cpus=RANKS,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
        )
        os.environ.update(hidden)
        try:
            yield scratch
        finally:
            ray.shutdown()
            # Ray's own forwarding loses the last lines at shutdown.
            for log in Path(scratch).glob("session_latest/logs/worker-*"):
                print(log.read_text())
