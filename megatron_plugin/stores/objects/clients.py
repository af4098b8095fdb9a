"""Sets up each provider's client from its usual variables, profiles and roles."""

import contextlib
import os
from datetime import timedelta
from typing import Any, NamedTuple

from .addresses import BucketName

_LONGEST_REQUEST_S = 120.0
# A retry keeps its first signature, which S3 accepts for a few minutes only.
_LONGEST_RETRYING_S = 240.0
# Boto renews a role's keys when 10 to 15 minutes are left, so what it hands out lasts this long.
_KEYS_LAST = timedelta(minutes=8)
_AZURE_CONNECTION = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
_AZURE_CLI_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}


class Clients(NamedTuple):
    objects: Any  # obstore's
    boto: Any = None  # on S3, for unfinished uploads, which obstore can't list


def connect(bucket: BucketName, timeout: float) -> Clients:
    """A request that stalls is given up and sent again well within `timeout`."""
    request = timedelta(seconds=min(_LONGEST_REQUEST_S, timeout / 4))
    retrying = timedelta(seconds=min(_LONGEST_RETRYING_S, timeout / 2))
    # Plain HTTP is used only where the user's endpoint asks for it.
    shared = {
        "client_options": {"timeout": request, "allow_http": True},
        "retry_config": {"retry_timeout": retrying},
    }
    return {"s3": _s3, "gcs": _gcs, "azure": _azure}[bucket.provider](
        bucket.name, dict(bucket.options), shared
    )


def _s3(name: str, options: dict[str, str], shared: dict[str, Any]) -> Clients:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    keys = map(options.get, ("access_key", "secret_key", "session_token", "region_name"))
    session = boto3.Session(*keys, profile_name=options.get("profile_name"))
    if not session.get_credentials():
        raise NoCredentialsError
    seconds = min(15.0, shared["client_options"]["timeout"].total_seconds())
    patience = Config(connect_timeout=seconds, read_timeout=seconds, retries={"max_attempts": 2})
    boto, headers = session.client("s3", endpoint_url=options.get("endpoint_url"), config=patience), {}
    # Boto follows a bucket to its own region, and obstore does not. Obstore will meet any failure again.
    with contextlib.suppress(BotoCoreError):
        try:
            headers = boto.head_bucket(Bucket=name)["ResponseMetadata"]["HTTPHeaders"]
        except ClientError as refusal:
            headers = refusal.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    own: Any = {"region": headers.get("x-amz-bucket-region", boto.meta.region_name)}
    usual = {f"https://s3.{region}amazonaws.com" for region in ("", f"{boto.meta.region_name}.")}
    if boto.meta.endpoint_url not in usual:
        own["aws_endpoint_url_s3"] = boto.meta.endpoint_url.rstrip("/")
    if (boto.meta.config.s3 or {}).get("addressing_style") == "virtual":
        own["virtual_hosted_style_request"] = True
        if "aws_endpoint_url_s3" in own:
            own["aws_endpoint_url_s3"] = own["aws_endpoint_url_s3"].replace("://", f"://{name}.", 1)
    if name.endswith("--x-s3"):
        own["s3_express"] = True
    if "AWS_UNSIGNED_PAYLOAD" not in os.environ:  # hashing every part would take more CPU than sending it
        own["unsigned_payload"] = True
    credentials = Boto3CredentialProvider(session, ttl=_KEYS_LAST)
    credentials.config = {}
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        with open(bundle, "rb") as certificates:
            shared["client_options"]["root_certificate"] = certificates.read()
    return Clients(S3Store(name, config=own, credential_provider=credentials, **shared), boto)


def _gcs(name: str, options: dict[str, str], shared: dict[str, Any]) -> Clients:
    from obstore.store import GCSStore

    return Clients(GCSStore(name, **shared))


def _azure(name: str, options: dict[str, str], shared: dict[str, Any]) -> Clients:
    from obstore.store import AzureStore

    own: Any = {key: os.environ[name] for name, key in _AZURE_CLI_VARIABLES.items() if name in os.environ}
    if endpoint := options.get("endpoint_url"):
        own |= {"endpoint": endpoint, "account_name": endpoint.partition("://")[2].partition(".")[0]}
    connection = options.get("connection") or os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    fields = dict(pair.partition("=")[::2] for pair in connection.split(";"))
    if "EndpointSuffix" in fields and "AccountName" in fields:
        fields.setdefault("BlobEndpoint", f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}")
    own |= {key: fields[field] for field, key in _AZURE_CONNECTION.items() if field in fields}
    return Clients(AzureStore(name, config=own, **shared))
