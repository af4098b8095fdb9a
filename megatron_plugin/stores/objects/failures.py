"""Turns a client's error into an `OSError` that names the cause and quotes no secret."""

import contextlib
import errno
import re
from collections.abc import Iterator

from ...errors import FastCkptError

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
    "403": (errno.EACCES, "these credentials are wrong, or lack the permission"),
    "404": (errno.ENOENT, "there is no such object"),
    **dict.fromkeys(("409", "412"), (errno.EEXIST, "another job has changed it")),
    "416": (errno.ERANGE, "the object is shorter than that"),
    "501": (errno.EOPNOTSUPP, "the server does not support that"),
}


@contextlib.contextmanager
def translating(url: str) -> Iterator[None]:
    try:
        yield
    except FastCkptError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        failure = OSError(*_cause(error), url)
    else:
        return
    # Not chained: a server's refusal repeats the signed request, session token included.
    raise failure from None


def _cause(error: Exception) -> tuple[int, str]:
    text, reply = str(error), getattr(error, "response", None)
    if isinstance(reply, dict):  # boto's
        status = str(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", ""))
        code = reply.get("Error", {}).get("Code", "")
    else:
        status, code = _first(r"status code: (\d{3})", text), _first(r"<Code>([\w.]{1,60})</Code>", text)
    if status:
        number, cause = _CAUSES.get(code) or _CAUSES.get(status) or (errno.EIO, "the server failed")
        return number, f"{cause}: HTTP {status} {code}".strip()
    if isinstance(error, FileNotFoundError):
        return _CAUSES["404"]
    summary = re.sub(r"\?\S*", "", re.split(r"[\n<]", text)[0])[:300]
    return errno.EIO, f"{summary} {_first(r'kind: (Connect|Timeout|Interrupted)', text).lower()}".strip()


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
