"""`fast-ckpt bench` against a MinIO of its own on 127.0.0.1, directly and with a delay on each request.

    python -m examples.measure.bench_a_bucket DIR [--delays-ms 0 30] [options of fast-ckpt bench]

The server keeps its objects in DIR, and shares this machine's CPUs. It needs the `cloud` extra, and `minio`
(conda-forge's minio-server) on the PATH.
"""

import argparse
import os
import subprocess
import sys

from examples.measure.servers import BUCKET, minio


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory")
    parser.add_argument("--delays-ms", type=float, nargs="+", default=[0, 30])
    options, extra = parser.parse_known_args()
    os.makedirs(options.directory, exist_ok=True)
    command = [sys.executable, "-m", "megatron_plugin.cli", "bench", f"s3://{BUCKET}/run", *extra]
    for delay_ms in options.delays_ms:
        print(f"\n{delay_ms:g} ms added to each request", file=sys.stderr, flush=True)
        with minio(options.directory, delay_ms / 1000) as variables:
            if status := subprocess.run(command, env=variables).returncode:
                raise SystemExit(status)


if __name__ == "__main__":
    main()
