"""Turns a client's error into an `OSError` that names the cause and quotes no secret."""

import contextlib
import errno
import re
from collections.abc import Iterator

from ...errors import FastCkptError
from .google_tokens import TOKEN_REFUSED, TOKEN_UNAVAILABLE

_CREDENTIALS = "the credentials were refused"
_CAUSES = {
    **dict.fromkeys(("NoSuchBucket", "ContainerNotFound"), (errno.ENXIO, "there is no such bucket")),
    **dict.fromkeys(
        (
            "InvalidAccessKeyId",
            "SignatureDoesNotMatch",
            "ExpiredToken",
            "InvalidToken",
            "AuthenticationFailed",
            "401",
        ),
        (errno.EACCES, _CREDENTIALS),
    ),
    **dict.fromkeys(
        ("403", "AccessDenied"), (errno.EACCES, "these credentials are wrong, or lack the permission")
    ),
    "404": (errno.ENOENT, "there is no such object"),
    **dict.fromkeys(("409", "412"), (errno.EEXIST, "another job has changed it")),
    "416": (errno.ERANGE, "the object is shorter than that"),
    "501": (errno.EOPNOTSUPP, "the server does not support that"),
}
# What botocore repeats for S3, and the statuses that Google's and Azure's clients repeat.
_TRANSIENT = {
    *("408", "429", "500", "502", "503", "504", "509"),
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "BadDigest", "InternalError"),
    *("SlowDown", "Throttling", "ThrottlingException", "ThrottledException", "TooManyRequestsException"),
    *("RequestThrottled", "RequestThrottledException", "RequestLimitExceeded", "BandwidthLimitExceeded"),
    "KMS.ThrottlingException",
}
_BOTO_NETWORK_ERRORS = {"ConnectionError", "HTTPClientError"}


class Transient(OSError):
    """The same request may succeed later. It may also have taken effect."""


class Unreachable(Transient):
    """No connection could be made."""


@contextlib.contextmanager
def translating(url: str) -> Iterator[None]:
    try:
        yield
    except FastCkptError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        failure = _failure(error, url)
    else:
        return
    # Not chained: a server's refusal repeats the signed request, session token included.
    raise failure from None


def _failure(error: Exception, url: str) -> OSError:
    """Obstore has one exception type for most failures, so only its text tells them apart."""
    text, reply = str(error), getattr(error, "response", None)
    if isinstance(reply, dict):  # boto's
        status = str(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", ""))
        code = reply.get("Error", {}).get("Code", "")
    else:
        status = _first(r"status code: (\d{3})", text)
        code = _first(r"(?:<Code>|\(code: )([\w.]{1,60})[<)]", text)
    if status or code:
        status = status or "200"  # a deletion or a completion reports its failure in the body
        if {status, code} & _TRANSIENT:
            return Transient(errno.EIO, f"the server failed: HTTP {status} {code}".strip(), url)
        number, cause = _CAUSES.get(code) or _CAUSES.get(status) or (errno.EIO, "the server failed")
        return OSError(number, f"{cause}: HTTP {status} {code}".strip(), url)
    if isinstance(error, FileNotFoundError):
        return OSError(*_CAUSES["404"], url)
    if TOKEN_REFUSED in text:
        return OSError(errno.EACCES, f"{_CREDENTIALS}: {TOKEN_REFUSED}", url)
    if TOKEN_UNAVAILABLE in text:
        return Unreachable(errno.EIO, TOKEN_UNAVAILABLE, url)
    summary = re.sub(r"\?\S*", "", re.split(r"[\n<]", text)[0])[:300]
    kind = _first(r"kind: (Connect|Timeout|Interrupted)\b", text)
    cause = f"{summary} {kind.lower()}".strip()
    if kind == "Connect":
        return Unreachable(errno.EIO, cause, url)
    is_boto_network_error = _BOTO_NETWORK_ERRORS & {base.__name__ for base in type(error).__mro__}
    return (Transient if "HttpError" in text or is_boto_network_error else OSError)(errno.EIO, cause, url)


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
