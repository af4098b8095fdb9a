"""Tells "the latest", which a script has asked `get_last_checkpoint` for, from a path that a user typed."""

from typing import Any

from ...util.paths import absolute

_answers: dict[str, str | None] = {}  # by directory


def note_answer(original: Any, folder: Any) -> str | None:
    """Stands in for `get_last_checkpoint`."""
    _answers[absolute(folder)] = answer = original(folder)
    return answer


def forget_answers() -> None:
    """After a save, or a `train` that has used it, an answer no longer means the latest."""
    _answers.clear()


def directory_searched_for(checkpoint: object, output_dir: str) -> str | None:
    """The directory whose latest step `train` is asked for, if any. An equal path is not the same answer."""
    if checkpoint is True or (checkpoint is None and _answers.get(output_dir, "") is None):
        return output_dir
    return next((folder for folder, answer in _answers.items() if answer and answer is checkpoint), None)
