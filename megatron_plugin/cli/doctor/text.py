"""The report, for a person."""

from typing import Any

from ..terminal import say, show_table
from .statuses import ABSENT

_WORKS = {True: "yes", False: "NO", None: "not tried"}
_WITHOUT_A_VALUE = {"keep": "off", "local_dir": "none"}


def show(report: dict[str, Any]) -> None:
    _show_environment(report["environment"], report["settings"])
    _show_trainers(report["trainers"])
    _show_settings(report["settings"])
    if report["storage"]:
        _show_storage(report["storage"], report["failures"])
    say()
    _show_verdict(report["failures"], report["storage"])


def _show_environment(found: dict[str, Any], settings: dict[str, Any]) -> None:
    say(
        f"fast-ckpt {found['fast_ckpt']}, Python {found['python']} ({found['executable']}), {found['system']}"
    )
    state = "FAST_CKPT is not set" if settings["variable"] is None else f"FAST_CKPT={settings['variable']}"
    say(f"{state}." if settings["is_on"] else f"{state}. This is what FAST_CKPT=1 would do.")
    if not found["variable_works"]:
        say(
            "FAST_CKPT=1 does nothing in this Python, which does not read the package's .pth file. Install "
            "the package without --target, or call megatron_plugin.install() first.",
            "yellow",
        )


def _show_trainers(trainers: list[dict[str, Any]]) -> None:
    installed = [trainer for trainer in trainers if trainer["status"] != ABSENT]
    rows = [
        (trainer["name"], trainer["version"] or "", trainer["status"], *(trainer["gets"] or {}).values())
        for trainer in installed
    ]
    say()
    show_table(
        ("trainer", "version", "status", "fallback", "async", "keep", "local tier"), rows, text_columns=7
    )
    say("Each one that fits also gets our writer, a record of each save and a checked load.")
    for trainer in installed:
        for note in trainer["notes"]:
            say(f"{trainer['name']}: {note}", "yellow")
    if absent := [trainer["name"] for trainer in trainers if trainer["status"] == ABSENT]:
        say(f"Not installed: {', '.join(absent)}")


def _show_settings(settings: dict[str, Any]) -> None:
    if rows := [
        (name, _text(name, given["value"]), given["origin"]) for name, given in settings["values"].items()
    ]:
        say()
        show_table(("setting", "value", "from"), rows, text_columns=3)
    for warning in settings["warnings"]:
        say(warning, "yellow")


def _text(name: str, value: object) -> str:
    """As one would write the setting."""
    if value is None:
        return _WITHOUT_A_VALUE.get(name, "auto")
    if isinstance(value, bool):
        return "on" if value else "off"
    if name == "timeout":
        return f"{value:g}s"
    if name in ("block_size", "staging_limit") and isinstance(value, int) and not value % (1 << 20):
        return f"{value >> 20}MiB"
    return str(value)


def _show_storage(storage: dict[str, Any], failures: list[str]) -> None:
    facts = [f"{name} {storage[name]}" for name in ("filesystem", "backend") if storage[name]]
    say()
    say(f"{storage['path']} ({', '.join(facts)})" if facts else storage["path"], "bold")
    checks = storage["checks"]
    if checks:
        rows = [
            (name, _WORKS[check["works"]], check["lost"] or check["detail"]) for name, check in checks.items()
        ]
        show_table(("storage", "allows", "what is lost, or a remark"), rows, text_columns=3)
    for name, check in checks.items():
        if check["lost"] and (cause := f"{name}: {check['detail']}") not in failures:  # Those come last.
            say(cause, "yellow")
    for note in storage["notes"]:
        say(note, "yellow")


def _show_verdict(failures: list[str], storage: dict[str, Any] | None) -> None:
    if failures:
        say(f"A save would fail. {failures[0]}", "bold red")
        for failure in failures[1:]:
            say(f"Also: {failure}", "red")
    elif not storage:
        say("The settings are valid. Give a PATH to try a save there.")
    elif storage["unchecked"]:
        say(f"The storage is not checked: {storage['unchecked']}.", "yellow")
    elif storage["checks"]["save and load"]["works"]:
        say("A save and a load work here.", "bold green")
    else:
        say("Nothing was found that would make a save fail, but none was tried.", "yellow")
