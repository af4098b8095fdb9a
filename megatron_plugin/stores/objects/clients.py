"""Sets up each provider's client from its usual variables, profiles and roles."""

import contextlib
import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .addresses import BucketName
from .google_tokens import credentials_for_google_auth, token_provider
from .retries import Retries

_LONGEST_REQUEST_S = 120.0
# Boto renews a role's keys when 10 to 15 minutes are left, so what it hands out lasts this long.
_KEYS_LAST = timedelta(minutes=8)
_AZURE_CONNECTION = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
_AZURE_CLI_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}


class Clients:
    def __init__(self, make: Callable[..., Any], boto: Any, retries: Retries) -> None:
        self._make, self._retries = make, retries
        self.objects = make(retry_config=retries.brief())  # obstore's
        self.boto = boto  # on S3, for the requests that obstore does not offer

    @functools.cached_property
    def for_parts(self) -> Any:
        return self._make(retry_config=self._retries.for_parts())


def connect(bucket: BucketName, timeout: float) -> Clients:
    """A request that stalls is given up and sent again well within `timeout`."""
    request = timedelta(seconds=min(_LONGEST_REQUEST_S, timeout / 4))
    # Plain HTTP is used only where the user's endpoint asks for it.
    http = {"timeout": request, "allow_http": True}
    set_up = {"s3": _s3, "gcs": _gcs, "azure": _azure}[bucket.provider]
    make, boto = set_up(bucket.name, dict(bucket.options), http)
    return Clients(functools.partial(make, client_options=http), boto, Retries(timeout))


def _s3(name: str, options: dict[str, str], http: dict[str, Any]) -> tuple[Callable[..., Any], Any]:
    import boto3
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    keys = map(options.get, ("access_key", "secret_key", "session_token", "region_name"))
    settings = botocore.session.get_session()
    session = boto3.Session(*keys, botocore_session=settings, profile_name=options.get("profile_name"))
    if not session.get_credentials():
        raise NoCredentialsError
    seconds = min(15.0, http["timeout"].total_seconds())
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
    if bundle := settings.get_config_variable("ca_bundle"):  # the variable, or else the profile's
        with open(bundle, "rb") as certificates:
            http["root_certificate"] = certificates.read()
    return functools.partial(S3Store, name, config=own, credential_provider=credentials), boto


def _gcs(name: str, options: dict[str, str], http: dict[str, Any]) -> tuple[Callable[..., Any], Any]:
    from obstore.store import GCSStore

    info = credentials_for_google_auth()
    tokens = token_provider(info, http["timeout"].total_seconds()) if info else None
    return functools.partial(GCSStore, name, credential_provider=tokens), None


def _azure(name: str, options: dict[str, str], http: dict[str, Any]) -> tuple[Callable[..., Any], Any]:
    from obstore.store import AzureStore

    own: Any = {key: os.environ[name] for name, key in _AZURE_CLI_VARIABLES.items() if name in os.environ}
    if endpoint := options.get("endpoint_url"):
        own |= {"endpoint": endpoint, "account_name": endpoint.partition("://")[2].partition(".")[0]}
    connection = options.get("connection") or os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    fields = dict(pair.partition("=")[::2] for pair in connection.split(";"))
    if "EndpointSuffix" in fields and "AccountName" in fields:
        fields.setdefault("BlobEndpoint", f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}")
    own |= {key: fields[field] for field, key in _AZURE_CONNECTION.items() if field in fields}
    return functools.partial(AzureStore, name, config=own), None
