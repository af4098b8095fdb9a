"""A real S3 server on 127.0.0.1, and a bucket in it for each test. `make` installs the server."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from .nodes import free_port

SERVERS = Path(os.environ.get("TEST_SERVERS") or Path(__file__).resolve().parents[2] / ".nox/servers")
ACCESS_KEY, SECRET_KEY = "fast-ckpt-test", "s3cr3t-of-the-test-server"
_numbers = itertools.count()


def s3_variables(endpoint):
    """Fixed, so that no client looks for a profile or a metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


@contextlib.contextmanager
def serving(command, health, variables=None):
    """Runs a server until the block ends. It is ready once `health` answers."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    server = subprocess.Popen(command, env=os.environ | (variables or {}), stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                direct.open(health, timeout=10).close()
                break
            except OSError as error:
                if getattr(error, "code", 500) < 500:
                    break
                assert server.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.05)
        yield
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def minio(directory):
    """Yields its endpoint."""
    program = shutil.which("minio", path=f"{SERVERS / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert program, "minio is missing: run `make test-cloud`, or put it on the PATH"
    address = f"127.0.0.1:{free_port()}"
    variables = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    variables |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [
        program,
        "server",
        "--quiet",
        "--address",
        address,
        "--certs-dir",
        f"{directory}/certs",
        f"{directory}/data",
    ]
    with serving(command, f"http://{address}/minio/health/cluster", variables):
        yield f"http://{address}"


@contextlib.contextmanager
def azurite():
    """Azure's own emulator. Yields a connection string."""
    port, key = free_port(), base64.b64encode(SECRET_KEY.encode()).decode()
    command = [SERVERS / "node_modules/.bin/azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    variables = {
        "AZURITE_ACCOUNTS": f"fastckpt:{key}",
        "PATH": f"{SERVERS / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    with serving(command, f"http://127.0.0.1:{port}/", variables):
        yield f"AccountName=fastckpt;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/fastckpt"


def new_container(connection):
    from azure.storage.blob import BlobServiceClient

    BlobServiceClient.from_connection_string(connection).create_container(
        name := f"container-{next(_numbers)}"
    )
    return f"az://{name}"


@dataclass
class Bucket:
    """As another client, boto3, sees it. `url` is for the product."""

    endpoint: str
    name: str = ""

    def __post_init__(self):
        import boto3

        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, **keys)
        self.name = self.name or f"bucket-{os.getpid()}-{next(_numbers)}"
        self.client.create_bucket(Bucket=self.name)
        self.url, self.variables = f"s3://{self.name}", s3_variables(self.endpoint)

    def role(self, *statements):
        """Variables with keys that the server holds to these statements of a policy."""
        import boto3

        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        granted = boto3.client("sts", "us-east-1", endpoint_url=self.endpoint, **keys).assume_role(
            RoleArn="arn:minio:iam:::role/test",
            RoleSessionName="test",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
            "AWS_SESSION_TOKEN": granted["SessionToken"],
        }

    def listing(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))

    def uploads(self):
        """The keys of unfinished multipart uploads. Without a whole key, MinIO lists those of all buckets."""

        def listed(key):
            return [
                item["Key"]
                for item in self.client.list_multipart_uploads(Bucket=self.name, Prefix=key).get(
                    "Uploads", ()
                )
            ]

        return sorted(found for key in set(listed("")) for found in listed(key))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def download(self, prefix, directory):
        for key in self.listing(f"{prefix}/"):
            (path := directory / key[len(prefix) + 1 :]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return directory

    def upload(self, directory, prefix):
        for path in filter(Path.is_file, directory.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(directory)}", path.read_bytes())
        return f"{self.url}/{prefix}"
