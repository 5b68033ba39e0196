"""Puts the page together. All text goes in through Jinja's escaping, or as JSON."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from glassloop.errors import UserError
from glassloop.files import replace_text
from glassloop.metrics import logbook
from glassloop.metrics.diagnosis.custom import saved_findings
from glassloop.metrics.diagnosis.doctor import Doctor
from glassloop.metrics.diagnosis.finding import Finding, evidence_key
from glassloop.metrics.report.charts import SECTIONS, lay_out
from glassloop.metrics.report.curves import Curves
from glassloop.metrics.report.samples import choose_samples
from glassloop.text import as_text, printable

# With the chart library's 5 MB, these keep a page of any number of runs under 30 MB.
CURVE_BYTES, SAMPLE_BYTES = 10_000_000, 11_000_000
PARTS = ("page.html", "page.css", "shared.js", "charts.js", "browser.js")


def write_report(folders: Sequence[Path]) -> Path:
    """Write one report of all these runs, into the first run's folder."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = [_read(f, printable(name), len(folders)) for f, name in zip(folders, names, strict=True)]
    charts = lay_out(dict.fromkeys(key for run in runs for key in run["curves"]))
    html, css, *scripts = ((files(__package__) / name).read_text("utf-8") for name in PARTS)
    library = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    data = json.dumps({"runs": runs, "charts": charts}, ensure_ascii=False, separators=(",", ":"))
    page = jinja2.Template(html, autoescape=True, trim_blocks=True).render(
        runs=runs,
        sections={name: [c for c in charts if c["section"] == name] for name in SECTIONS},
        style=css,
        data=data.replace("<", "\\u003c"),  # No text may close the script element.
        scripts=[library.replace("</script", "<\\/script"), *scripts],
    )
    target = folders[0] / "report.html"
    try:
        replace_text(target, as_text(page))
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from None
    return target


def _read(folder: Path, name: str, runs: int) -> dict[str, Any]:
    doctor, curves, step = Doctor(), Curves(), 0
    for row in logbook.read_rows(logbook.find_log(folder)):
        doctor.see(step := int(row["step"]), row)
        curves.add(step, row)
    doctor.adopt(saved_findings(folder))
    packed = curves.pack(CURVE_BYTES // runs)
    steps = [finding.step for finding in doctor.findings]
    return {
        "name": name,
        "step": step,
        "findings": [_shown(finding, packed["curves"]) for finding in doctor.findings],
        "unjudged": doctor.unjudged,
        **packed,
        **choose_samples(folder, steps, SAMPLE_BYTES // runs),
    }


def _shown(finding: Finding, curves: dict[str, Any]) -> dict[str, Any]:
    evidence = []
    for name, value in finding.evidence.items():
        key = evidence_key(name)
        curve = key if key in curves else None
        evidence.append({"name": printable(name), "value": f"{value:.4g}", "curve": curve})
    texts = ("rule", "severity", "summary", "cause", "advice")
    return {name: printable(getattr(finding, name)) for name in texts} | {
        "step": finding.step,
        "evidence": evidence,
        "curve": next(filter(None, (item["curve"] for item in evidence)), None),
    }
