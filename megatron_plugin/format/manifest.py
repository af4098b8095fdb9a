"""The step manifest, which commits several saves and small files as one checkpoint.

`fast_ckpt_step.json` is empty while the step is unfinished. It then has `format` (1), `crc32` (of
`checkpoint` as JSON) and `checkpoint`, which has:

- `step`, and `save_id`, a random name for this save of the step.
- `parts`: each DCP subdirectory, with the fingerprint of its `.metadata`.
- `files`: each small file, with its size and CRC-32.
- `members`, if the trainer names its own files: each one's relative path, size, CRC-32 and writing rank.
"""

import json
import re
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import DamagedCheckpointError, describe
from .entries import check_name
from .metadata import DATA_SUFFIX

# The file is empty from the start of the step's save until its commit.
STEP_MANIFEST = "fast_ckpt_step.json"
MAX_MANIFEST_BYTES = 256 << 20
MAX_SMALL_FILE_BYTES = 64 << 20
_NAME = re.compile(r"(?!.*fast[-_]ckpt)[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


class MemberFile(NamedTuple):
    """A file of any size that the trainer loads by itself."""

    size: int
    crc: int
    rank: int  # that wrote it, and is the likeliest to load it


class StepManifest(NamedTuple):
    step: int
    parts: dict[str, str]  # The fingerprint of each DCP subdirectory, whose files have CRCs of their own.
    files: dict[str, list[int]]  # The size and CRC-32 of each small file.
    members: dict[str, MemberFile]  # They go by their relative paths.
    save_id: str  # It comes last, because a fingerprint is made from the end of the file.

    @classmethod
    def parse(cls, content: bytes) -> "StepManifest":
        try:
            body = unseal(content)
            members = {name: MemberFile(*map(int, row)) for name, row in body.pop("members", {}).items()}
            manifest = cls(**body, members=members)
            for name in (*manifest.parts.keys(), *manifest.files.keys(), *members):
                check_name(name)
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise DamagedCheckpointError(f"the manifest is damaged: {describe(error)}") from None
        return manifest


def size_and_crc(content: bytes) -> list[int]:
    return [len(content), crc32(content)]


def check_member_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name.endswith(DATA_SUFFIX):
        raise ValueError(
            f"{name!r} can't be a name in a step. Use up to 100 letters, digits and _.-, begin with none of "
            f".-, and leave out fast_ckpt, fast-ckpt and {DATA_SUFFIX}"
        )


def seal(body: dict[str, Any]) -> bytes:
    """Return `body` as JSON, with a format number and a CRC."""
    return json.dumps({"format": 1, "crc32": crc32(json.dumps(body).encode()), "checkpoint": body}).encode()


def unseal(content: bytes) -> Any:
    """Return the body of a sealed document, or raise `ValueError`."""
    try:
        document = json.loads(content)
        number, crc, body = document["format"], document["crc32"], document["checkpoint"]
        is_intact = crc == crc32(json.dumps(body).encode())
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError(describe(error)) from None
    if number != 1 or not is_intact:
        raise ValueError("its CRC does not match" if number == 1 else f"it has the unknown format {number!r}")
    return body
