"""`fast-ckpt dashboard`: creates or updates a saved W&B view of the checkpoint metrics."""

import argparse
import re
from typing import Any

from ..errors import FastCkptError, describe
from ..timing.record import STEP_KEY, FailureRecord, LoadRecord, LocalSaveRecord, SaveRecord
from .terminal import say, show_table

_TITLE = "Checkpoints"
# W&B finds a view by this name, so a second run updates the first one's view even if it was retitled.
_VIEW_NAME = "nw-fastckpt-v"
# Sections, their panels, and each panel's fields of the records.
_SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Cost": {
        "Blocked and durable time (s)": ("blocked_s", "durable_s"),
        "Blocked share of wall time (%)": ("overhead_pct",),
        "Phases (s)": ("wait_s", "plan_s", "stage_s", "write_s", "commit_s"),
    },
    "Storage": {"Throughput (GB/s)": ("throughput_gb_s",), "Size (bytes)": ("bytes",)},
    "Ranks": {"Slowest rank": ("slowest_rank",), "Slowest rank over median": ("rank_skew",)},
    "Local tier": {
        "Local blocked and replicated time (s)": ("local_blocked_s", "local_replicated_s"),
        "Local size (bytes)": ("local_bytes",),
        "Steps spared by a resume": ("load_steps_spared",),
    },
    "Failures and loads": {
        "Failed saves": ("failed",),
        "Load time (s)": ("load_s",),
        "Load throughput (GB/s)": ("load_throughput_gb_s",),
        "Load size (bytes)": ("load_bytes",),
    },
}
_KEYS = (
    SaveRecord.metric_keys()
    | LocalSaveRecord.metric_keys()
    | FailureRecord.metric_keys()
    | LoadRecord.metric_keys()
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", metavar="ENTITY/PROJECT")
    parser.add_argument("--dry-run", action="store_true", help="print the view, and contact nothing")


def run(arguments: argparse.Namespace) -> int:
    if not (match := re.fullmatch(r"([^/\\#?%:\s]+)/([^/\\#?%:]+)", arguments.project)):
        raise FastCkptError(f"expected ENTITY/PROJECT, such as my-team/gpt, not {arguments.project!r}")
    if arguments.dry_run:
        say(f"The view {_TITLE!r} of {arguments.project}, with every panel against {STEP_KEY}:")
        rows = [
            (section, title, ", ".join(_KEYS[name] for name in names))
            for section, panels in _SECTIONS.items()
            for title, names in panels.items()
        ]
        show_table(("section", "panel", "keys"), rows, text_columns=3)
        return 0
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise FastCkptError(f"dashboard needs `pip install wandb-workspaces` ({error})") from error
    try:
        view, verb = _view(workspaces, *match.groups())
        view.settings.x_axis = STEP_KEY
        view.sections = [
            workspaces.Section(
                name=section,
                is_open=True,
                panels=[
                    panels.LinePlot(title=title, x=STEP_KEY, y=[_KEYS[name] for name in names])
                    for title, names in plots.items()
                ],
            )
            for section, plots in _SECTIONS.items()
        ]
        say(f"{verb} {view.save().url}")
    except Exception as error:  # W&B's errors have no common base
        raise FastCkptError(f"cannot save the view in {arguments.project}: {describe(error)}") from error
    return 0


def _view(workspaces: Any, entity: str, project: str) -> tuple[Any, str]:
    new = workspaces.Workspace(entity=entity, project=project, name=_TITLE)
    new._internal_name = _VIEW_NAME  # private: the library would draw a random name each time
    try:
        return workspaces.Workspace.from_url(new.url), "Updated"
    except ValueError as error:
        if not re.match(r"Workspace .* not found", str(error)):
            raise
    return new, "Created"
