"""`fast-ckpt bench` against a MinIO of its own on 127.0.0.1, directly and with a delay on each request.

    python -m examples.measure.bench_a_bucket DIR [--delays-ms 0 30] [options of fast-ckpt bench]

The server keeps its objects in DIR, and shares this machine's CPUs. It needs the `cloud` extra, and `minio`
(conda-forge's minio-server) on the PATH.
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import boto3

from examples.measure import delay

KEY, SECRET, BUCKET = "fast-ckpt-bench", "only-on-this-machine", "bench"
# Fixed, so that no client looks for a profile or a metadata service.
VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MINIO_API_DELETE_CLEANUP_INTERVAL": "1s",  # or deleted objects keep their space for minutes
}


@contextlib.contextmanager
def minio(directory: str) -> Iterator[int]:
    """Yields its port, once it has the bucket."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{directory}/certs"]
    with subprocess.Popen(["minio", "server", *options, f"{directory}/data"], stdout=sys.stderr) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    raise SystemExit("minio did not start")
                time.sleep(0.1)
            boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket=BUCKET)
            yield port
        finally:
            server.kill()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def delayed(port: int, delay_s: float) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        relay = multiprocessing.get_context("fork").Process(
            target=delay.serve, args=(listener, port, delay_s)
        )
        relay.start()
        try:
            yield listener.getsockname()[1]
        finally:
            relay.kill()
            relay.join()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory")
    parser.add_argument("--delays-ms", type=float, nargs="+", default=[0, 30])
    options, extra = parser.parse_known_args()
    if not shutil.which("minio"):
        parser.error("minio is not on the PATH")
    for name in [name for name in os.environ if name.startswith(("AWS_", "MSC_"))]:
        del os.environ[name]
    os.environ |= VARIABLES
    os.makedirs(options.directory, exist_ok=True)
    command = [sys.executable, "-m", "megatron_plugin.cli", "bench", f"s3://{BUCKET}/run", *extra]
    with tempfile.TemporaryDirectory(dir=options.directory) as data, minio(data) as direct:
        for delay_ms in options.delays_ms:
            print(f"\n{delay_ms:g} ms added to each request", file=sys.stderr, flush=True)
            with delayed(direct, delay_ms / 1000) if delay_ms else contextlib.nullcontext(direct) as port:
                endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
                if status := subprocess.run(command, env=os.environ | endpoint).returncode:
                    raise SystemExit(status)
            client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{direct}")
            if left := client.list_objects_v2(Bucket=BUCKET).get("Contents"):
                raise SystemExit(f"the benchmark left {left[0]['Key']}")


if __name__ == "__main__":
    main()
