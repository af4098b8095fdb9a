"""Which bucket and key a URL names, and whether our client can serve it."""

import functools
import importlib.util
import os
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import without_secrets
from .google_tokens import credentials_for_google_auth

_PROVIDERS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure"}
_PACKAGES = {"s3": ("obstore", "boto3"), "gcs": ("obstore",), "azure": ("obstore",)}
# The options of a Multi-Storage Client profile that say where and who, and those that only tune its client.
_MSC_PLACE = {
    "s3": {"endpoint_url", "region_name", "profile_name"},
    "gcs": {"project_id"},
    "azure": {"endpoint_url"},
}
_MSC_TUNING = {
    *("max_pool_connections", "connect_timeout", "read_timeout", "retries", "rust_client"),
    *("multipart_threshold", "max_concurrency", "multipart_chunksize", "io_chunksize"),
}
_MSC_CREDENTIALS = {"s3": "S3Credentials", "azure": "AzureCredentials"}


class Unserved(Exception):
    """Says why a URL is left to the framework."""


@dataclass(frozen=True)
class BucketName:
    provider: str
    name: str
    options: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # a profile's, with its secrets


class Address(NamedTuple):
    bucket: BucketName
    key: str  # empty for the whole bucket


def address_of(url: str) -> Address:
    """`url` is as `paths.absolute` gives it. Makes no request."""
    scheme, _, rest = url.partition("://")
    if without_secrets(url) != url:
        raise Unserved("it holds credentials, which fast-ckpt takes only from the provider's own settings")
    name, _, key = rest.partition("/")
    if scheme == "msc":
        address = _in_profile(name, key)
    elif scheme not in _PROVIDERS:
        raise Unserved("fast-ckpt knows s3://, gs://, az:// and msc://")
    elif mapped := _msc_mapping(url):
        address = _in_profile(*mapped)
    elif _is_set_up_in_fsspec(_PROVIDERS[scheme]):
        raise Unserved(f"fsspec has settings of its own for {scheme}://, which may lead to another server")
    else:
        address = Address(BucketName(_PROVIDERS[scheme], name), key)
    if missing := [package for package in _PACKAGES[address.bucket.provider] if not _is_installed(package)]:
        raise Unserved(f"{missing[0]} is missing: pip install 'megatron-fast-ckpt[cloud]'")
    if address.bucket.provider == "gcs" and not all(map(_is_installed, ("google.auth", "requests"))):
        _check_obstore_reads_the_credentials()
    return address


def _check_obstore_reads_the_credentials() -> None:
    if info := credentials_for_google_auth():
        raise Unserved(f"{info['type']} credentials need google-auth: pip install 'google-auth[requests]'")


@functools.cache
def _is_installed(package: str) -> bool:
    parent = package.rpartition(".")[0]
    return (not parent or _is_installed(parent)) and importlib.util.find_spec(package) is not None


def _is_set_up_in_fsspec(provider: str) -> bool:
    settings = getattr(sys.modules.get("fsspec.config"), "conf", {})
    return any(
        settings.get(name) for name, own in (_PROVIDERS | {"abfs": "azure"}).items() if own == provider
    )


def _msc_mapping(url: str) -> tuple[str, str] | None:
    """Only a process that has imported the client can have been using its `path_mapping`."""
    return (
        _msc_settings(os.environ.get("MSC_CONFIG"))[1].find_mapping(url)
        if "multistorageclient" in sys.modules
        else None
    )


@functools.cache
def _msc_settings(file: str | None) -> tuple[dict[str, Any], Any]:
    try:
        from multistorageclient import StorageClientConfig
    except ImportError:
        raise Unserved("multi-storage-client, which reads its profile, is missing") from None
    try:
        return StorageClientConfig.read_msc_config()[0] or {}, StorageClientConfig.read_path_mapping()
    except Exception as error:  # its text may quote the file
        raise Unserved(f"Multi-Storage Client can't read its settings ({type(error).__name__})") from None


def _in_profile(name: str, key: str) -> Address:
    profile = _msc_settings(os.environ.get("MSC_CONFIG"))[0].get("profiles", {}).get(name)
    if not profile:
        raise Unserved(f"Multi-Storage Client's settings have no profile {name}")
    storage, credentials = profile.get("storage_provider", {}), profile.get("credentials_provider")
    provider, options = storage.get("type"), dict(storage.get("options", {}))
    unknown = set(profile) - {"storage_provider", "credentials_provider", "retry", "comment"}
    unknown |= set(options) - {"base_path", *_MSC_TUNING, *_MSC_PLACE.get(provider, ())}
    if provider not in _MSC_PLACE:
        unknown = {f"the provider {provider}"}
    elif credentials and credentials.get("type") != _MSC_CREDENTIALS.get(provider):
        unknown.add(credentials.get("type"))
    if unknown:
        raise Unserved(
            f"its profile {name} has {min(map(str, unknown))}, which only Multi-Storage Client knows"
        )
    options |= credentials.get("options", {}) if credentials else {}
    given = {
        key: os.path.expandvars(str(value))
        for key, value in options.items()
        if key not in _MSC_TUNING and value
    }
    bucket, *folders = (
        filter(None, f"{given.pop('base_path', '')}/{key}".split("/"))
        if key or "base_path" in given
        else [""]
    )
    return Address(BucketName(provider, bucket, tuple(sorted(given.items()))), "/".join(folders))
