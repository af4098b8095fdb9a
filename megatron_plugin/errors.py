"""The errors that this package raises."""

import errno
import re

_PASSWORD = re.compile(r"(?:(?<=\w://)|(?<=\w:/))[^\s/@:]{1,200}:[^\s@]{1,200}@")
_SIGNED_QUERY = re.compile(r"\?[^\s?]{0,2000}?\b(?:sig|[\w-]{0,20}(?:Signature|[Tt]oken))=\S*")


class FastCkptError(RuntimeError):
    """The base class of this package's errors. Its argument is the message.

    A failed save raises on every rank and commits nothing, so the next save can succeed.

    Example:
        try:
            save_and_time(sharded, "checkpoints/iter_100", step=100)
        except FastCkptError as error:
            print(f"Step 100 was not saved: {error}")
    """

    is_on_every_rank = False  # so that nobody tries to tell the others again
    was_agreed = False  # rather than met in a broken collective, whose result others may still get

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))  # it may quote a checkpoint


class ConfigError(FastCkptError, ValueError):
    """A setting is unknown or has a bad value."""


class SaveError(FastCkptError):
    """A save failed and was not committed. Raised on every rank."""


class LoadError(FastCkptError):
    """A load failed for a reason that says nothing against the checkpoint, such as an I/O error."""


class DamagedCheckpointError(FastCkptError):
    """A checkpoint's files are missing, truncated or changed. Its argument is the message.

    The state that was being loaded may then hold a mix of old and new values. Without `FAST_CKPT=1`,
    `dcp.load` wraps this error in its own `CheckpointException`.

    Example:
        strategy = FastLoadStrategy(collective=True)
        try:
            state = dist_checkpointing.load(sharded, "checkpoints/iter_200", strategy)
        except DamagedCheckpointError as error:
            sys.exit(f"Resume from an older step: {error}")
    """

    is_final = False  # a resume has given up on it


def describe(error: BaseException) -> str:
    """One line for an error, with the errno's name and the path where it has them."""
    if isinstance(error, OSError) and error.errno:
        name = errno.errorcode.get(error.errno, "error")
        where = f": {error.filename}" if error.filename else ""
        return f"{name} (errno {error.errno}, {error.strerror}){without_secrets(where)}"
    return (
        str(error)
        if isinstance(error, FastCkptError)
        else without_secrets(f"{type(error).__name__}: {error}")
    )


def printable(text: object) -> str:
    """With control codes spelled out, so that a terminal shows a name instead of obeying it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in without_secrets(str(text)))


def without_secrets(text: str) -> str:
    """Hides a password or a signature that a URL holds."""
    return _SIGNED_QUERY.sub("?***", _PASSWORD.sub("***@", text)) if ":/" in text else text
