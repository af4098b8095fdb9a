"""The report as one self-contained HTML page. All text from the log goes through `escape`."""

from collections.abc import Sequence

from ...timing.record import LocalSaveRecord, Record, SaveRecord
from . import content, plots
from .plots import escape
from .runs import PHASES, Run

_PLOTS: list[tuple[type[Record], str, str]] = [
    (SaveRecord, "blocked_s", "Training blocked (s)"),
    (SaveRecord, "durable_s", "Until durable (s)"),
    (SaveRecord, "throughput_gb_s", "Throughput (GB/s)"),
    (LocalSaveRecord, "local_blocked_s", "Local saves: training blocked (s)"),
    (LocalSaveRecord, "local_replicated_s", "Local saves: until replicated (s)"),
]
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Checkpoint report</title>
<style>
:root { color-scheme: light dark }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1060px; margin: 20px auto; padding: 0 20px }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 18px 40px }
h1 { font-size: 22px; margin: 0 0 12px } h2 { font-size: 15px; margin: 6px 0; overflow-wrap: anywhere }
p { margin: 0 0 8px; overflow-wrap: anywhere } .warning { border-left: 3px solid #e69f00; padding-left: 8px }
section { overflow-x: auto } table { border-collapse: collapse; width: 100% }
td, th { padding: 2px 0 2px 14px; text-align: right; border-bottom: 1px solid #8883; white-space: nowrap }
td:first-child { text-align: left; padding-left: 0 } th { white-space: normal; overflow-wrap: anywhere }
i { display: inline-block; width: 10px; height: 10px; border-radius: 50%; margin-right: 6px }
p + h2 { margin-top: 16px } th { vertical-align: bottom } small { display: inline-block; margin-right: 14px }
svg text { font-size: 11px; fill: currentColor } .grid { stroke: #8883 }
</style>
<h1>Checkpoint report</h1>
"""


def render(runs: Sequence[Run], mtbf_s: float | None) -> str:
    sections = [_table(runs), "".join(_findings(number, runs, mtbf_s) for number in range(len(runs)))]
    inked = [(plots.color(number), run) for number, run in enumerate(runs)]
    for kind, field, title in _PLOTS:
        if timed := [(ink, run) for ink, run in inked if run.events(kind)]:
            series = [plots.Series(run.name, ink, _stretches(run, kind, field)) for ink, run in timed]
            sections.append(f"<h2>{title}</h2>{_legend(timed)}{plots.lines(series)}")
    if ours := [(ink, run) for ink, run in inked if run.saves and run.backend != "stock"]:
        phases = {name.removesuffix("_s"): [(ink, run.median(name)) for ink, run in ours] for name in PHASES}
        title = "Phases, median (s; stage and write overlap)"
        sections.append(f"<h2>{title}</h2>{_legend(ours)}{plots.bars(phases)}")
    return f"{_HEAD}<main>\n" + "\n".join(f"<section>{s}</section>" for s in sections) + "\n</main></html>\n"


def _label(ink: str, name: str) -> str:
    return f'<i style="background: {ink}"></i>{escape(name)}'


def _legend(shown: Sequence[tuple[str, Run]]) -> str:
    return "".join(f"<small>{_label(ink, run.name)}</small>" for ink, run in shown)


def _table(runs: Sequence[Run]) -> str:
    (_, *names), *rows = content.table(runs)
    header = "".join(f"<th>{_label(plots.color(n), name)}</th>" for n, name in enumerate(names))
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr><td></td>{header}</tr>{body}</table>"


def _findings(number: int, runs: Sequence[Run], mtbf_s: float | None) -> str:
    run = runs[number]
    return "".join(
        [
            f"<h2>{_label(plots.color(number), run.name)}</h2>",
            *(f"<p>{escape(text)}</p>" for text in content.findings(run, runs, mtbf_s)),
            *(f'<p class="warning">{escape(text)}</p>' for text in content.warnings(run)),
        ]
    )


def _stretches(run: Run, kind: type[Record], field: str) -> list[list[tuple[float, float]]]:
    """One per attempt, as a restart may go back to an earlier step."""
    return [
        [(event.step, getattr(event, field)) for _, _, event in entries if isinstance(event, kind)]
        for entries in run.attempts
    ]
