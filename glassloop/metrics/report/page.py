"""Puts the page together. All text goes in through Jinja's escaping, or as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from glassloop.errors import UserError
from glassloop.files import replacing
from glassloop.metrics.logbook import find_log
from glassloop.metrics.report import results, settings
from glassloop.metrics.report.charts import SECTIONS, About, chart_of, lay_out
from glassloop.metrics.report.findings import Chart, tie_findings
from glassloop.metrics.report.foreign import foreign_meaning, foreign_section
from glassloop.metrics.report.prompts import TRENDS
from glassloop.metrics.report.runs import Run, read_run
from glassloop.metrics.run_log import RunLog, own_log
from glassloop.text import printable

NAME = "report.html"
SCRIPTS = ("shared", "view", "search", "charts", "cards", "browser", "prompts")


def write_report(sources: Sequence[RunLog | Path], target: Path | None = None) -> Path:
    """Write one report of these logs and runs' folders; by default, into the first one's folder."""
    logs = [own_log(find_log(each)) if isinstance(each, Path) else each for each in sources]
    target = target or (logs[0].folder or Path()) / NAME
    runs = [read_run(log, name, len(logs)) for log, name in zip(logs, _names(logs), strict=True)]
    parts = _render(runs)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(target) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(parts)
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror}. Name another place with --out."
        ) from None
    return target


def _names(logs: Sequence[RunLog]) -> list[str]:
    """Runs that share a name are told apart by their folders, or else by numbers."""
    uses = Counter(log.name for log in logs)
    return [
        log.name if uses[log.name] == 1 else str(log.folder or f"{log.name} ({number})")
        for number, log in enumerate(logs, 1)
    ]


def _render(runs: list[Run]) -> Iterator[str]:
    table = results.table_of([run.outcomes for run in runs])
    charts = lay_out(dict.fromkeys(key for run in runs for key in run.data["curves"]))
    own_keys = {key for run in runs if run.is_ours for key in run.data["curves"]}
    for chart in charts:
        if own_keys.isdisjoint(line["key"] for line in chart["lines"]):
            _describe_as_foreign(chart, runs)
    # It comes first in the list, so that a finding's link leads to the key's own chart.
    charts = _result_chart(table, len(runs)) + charts
    for chart in charts:
        if len(runs) > 1 and chart["has_whole"]:  # The runs alone are enough lines to begin with.
            chart["split"] = ""
    findings = [list(tie_findings(run, number, charts)) for number, run in enumerate(runs)]
    data = {"runs": [run.data | {"number": n} for n, run in enumerate(runs)], "charts": charts}
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    library = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    return _TEMPLATES.get_template("page.html").generate(
        runs=runs,
        results=table,
        findings=findings,
        settings=settings.compare([(run.trainer, run.settings) for run in runs]),
        result_charts=[chart for chart in charts if not chart["section"]],
        sections={name: [c for c in charts if c["section"] == name] for name in SECTIONS},
        trends=TRENDS,
        style=_part("page.css"),
        data=text.replace("<", "\\u003c"),  # No text may close the script element.
        scripts=[library.replace("</script", "<\\/script"), *(_part(f"{s}.js") for s in SCRIPTS)],
    )


def _part(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(_part), autoescape=True, trim_blocks=True
)


def _result_chart(table: dict[str, list[results.Row]], runs: int) -> list[Chart]:
    """The curves of the table's first part, whatever keys the runs log them under."""
    if not table:
        return []
    heading, rows = next(iter(table.items()))
    if heading == results.TRAINING:  # A reward and a divergence have no scale in common.
        rows = [row for row in rows if row.measure.source == rows[-1].measure.source]
    sources = {row.measure.source for row in rows}
    kind = "part" if sources == {results.REWARD} else "category"
    lines: dict[str, dict[str, Any]] = {}
    for (_, source, category), outcomes, _ in rows:
        named = len(sources) > 1 or not (category or runs > 1)
        label = ", ".join(filter(None, [source if named else "", category]))
        split = category and kind
        for key in (outcome.key for outcome in outcomes if outcome):
            lines[key] = {"key": key, "label": label, "split": split, "verdict": ""}
    start = "whole" if len(sources) > 1 or len(rows) > 8 else kind
    return [chart_of(heading, About("", ""), list(lines.values()), start) | {"id": "result-chart"}]


def _describe_as_foreign(chart: Chart, runs: list[Run]) -> None:
    """Only other trainers are on this chart, so it has their names and none of our settings."""
    key, chart["healthy"] = chart["lines"][0]["key"], ""
    if chart["name"] == printable(key):
        logged = (run.data["logged_as"].get(key, key) for run in runs if key in run.data["curves"])
        chart["name"] = printable(", ".join(dict.fromkeys(logged)))
        chart["meaning"] = printable(foreign_meaning(key, chart["meaning"]))
    if chart["section"] == "Other":
        chart["section"] = foreign_section(key)
