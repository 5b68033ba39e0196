"""Runs the rules as rows arrive, live or from a log, and keeps each finding once."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from glassloop.metrics.diagnosis.finding import Finding
from glassloop.metrics.diagnosis.history import History
from glassloop.metrics.diagnosis.rules import RULES
from glassloop.metrics.diagnosis.signals import SIGNALS, Row

FORMAT_VERSION = 1
_FAMILY_KEYS = {
    "category": "reward/<category>/accuracy",
    "held_out": "val-core/<source>/acc/mean@n",
    "held_out_category": "val-aux/<source>/<category>/acc/mean@n",
}


class Doctor:
    def __init__(self, history: History | None = None) -> None:
        self._history = history or History()
        self._found: dict[tuple[str, str], Finding] = {}
        self._steps: set[int] = set()

    def see(self, step: int, row: Row) -> list[Finding]:
        """The findings that are new, or graver than they were."""
        self._history.add(step, row)
        self._steps.add(step)
        news = []
        for rule in RULES:
            for finding in rule.judge(self._history) if rule.applies(self._history) else ():
                known = self._found.get((rule.name, finding.subject))
                if known is None or finding.gravity > known.gravity:
                    finite = {key: n for key, n in finding.evidence.items() if math.isfinite(n)}
                    finding = replace(finding, rule=rule.name, step=step, evidence=finite)
                    news.append(finding)
                    if known and known.gravity:  # one fault, dated from its first warning
                        worse = f"{finding.summary[:-1]} (by step {step})."
                        finding = replace(finding, step=known.step, summary=worse)
                    self._found[rule.name, finding.subject] = finding
        return news

    def read(self, rows: Iterable[Row]) -> "Doctor":
        for row in rows:
            self.see(int(row["step"]), row)
        return self

    @property
    def findings(self) -> list[Finding]:
        """The gravest first, and then by step: an early fault is often a later one's cause."""
        return sorted(self._found.values(), key=lambda finding: (-finding.gravity, finding.step))

    @property
    def unjudged(self) -> dict[str, str]:
        """What each rule lacks that could not be judged."""
        lacks = {}
        for rule in RULES:
            if not rule.applies(self._history):
                absent = (name for name in rule.needs[0].split() if not self._history.has(name))
                keys = (_FAMILY_KEYS.get(name) or SIGNALS[name][0] for name in absent)
                lacks[rule.name] = f"no key such as {' or '.join(keys)}"
            elif len(self._steps) < rule.steps:
                lacks[rule.name] = f"fewer than {rule.steps} steps"
        found = {finding.rule for finding in self._found.values()}
        return {name: reason for name, reason in lacks.items() if name not in found}

    def as_json(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return {"format_version": FORMAT_VERSION, "findings": findings, "unjudged": self.unjudged}
