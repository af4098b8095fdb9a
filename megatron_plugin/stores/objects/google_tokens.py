"""Tokens for the kinds of Google credentials that obstore can't read itself."""

import errno
import functools
import json
import os
from collections.abc import Callable
from datetime import UTC
from typing import Any

_KINDS = ("external_account", "external_account_authorized_user", "impersonated_service_account")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# A program with one of these gets its credentials from there, and not from the default file.
_OWN_VARIABLES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN", "GOOGLE_SKIP_SIGNATURE")
TOKEN_REFUSED, TOKEN_UNAVAILABLE = "Google refused to give a token", "Google's token service failed"


def credentials_for_google_auth() -> dict[str, Any] | None:
    """The content of the default credentials file, or None if it is left to obstore."""
    if any(name.startswith(_OWN_VARIABLES) for name in os.environ):
        return None
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    default = os.path.join(folder, "application_default_credentials.json")
    try:
        with open(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default, "rb") as file:
            info = json.load(file)
    except (OSError, ValueError):  # obstore reports it, or does without the file
        return None
    return info if isinstance(info, dict) and info.get("type") in _KINDS else None


def token_provider(info: dict[str, Any], timeout: float) -> Callable[[], dict[str, Any]]:
    """Not obstore's own provider, which needs aiohttp and quotes the token service's replies."""
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.auth.transport.requests import Request

    try:
        credentials = _credentials(info)
    except (GoogleAuthError, ValueError, LookupError, TypeError) as error:  # its text may quote the file
        reason = f"the {info['type']} credentials file is malformed ({type(error).__name__})"
        raise OSError(errno.EINVAL, reason) from None
    request = functools.partial(Request(), timeout=timeout)

    def token() -> dict[str, Any]:
        try:
            credentials.refresh(request)
        except GoogleAuthError as error:
            may_pass = error.retryable or isinstance(error, TransportError)
            raise RuntimeError(TOKEN_UNAVAILABLE if may_pass else TOKEN_REFUSED) from None
        expiry = credentials.expiry
        return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}

    return token


def _credentials(info: dict[str, Any]) -> Any:
    """Not `google.auth.default`, which also asks another service for a project that no bucket needs."""
    from google.auth import aws, external_account_authorized_user, identity_pool, pluggable
    from google.auth.impersonated_credentials import Credentials as Impersonated

    if info["type"] == "impersonated_service_account":
        return Impersonated.from_impersonated_service_account_info(info, _SCOPES)
    if info["type"] == "external_account_authorized_user":
        return external_account_authorized_user.Credentials.from_info(info)
    source = info["credential_source"]
    kind = aws if "environment_id" in source else pluggable if "executable" in source else identity_pool
    return kind.Credentials.from_info(info, scopes=_SCOPES)
