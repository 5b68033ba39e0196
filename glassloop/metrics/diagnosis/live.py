"""Diagnosis during training: it announces each new finding and keeps findings.json current."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from glassloop.files import replace_text
from glassloop.metrics.diagnosis.custom import FINDINGS, load_rules
from glassloop.metrics.diagnosis.doctor import Doctor
from glassloop.metrics.diagnosis.finding import Finding
from glassloop.metrics.logbook import MetricsRow

log = logging.getLogger(__name__)


class LiveDiagnosis:
    def __init__(self, folder: Path, rules: Sequence[str], alert: Callable[[Finding], None]):
        self._path, self._alert = folder / FINDINGS, alert
        self.doctor = Doctor(own=load_rules(rules))
        self.critical: list[str] = []  # the rules that turned critical since this process began

    def see(self, step: int, row: MetricsRow) -> None:
        for finding in self.doctor.see(step, row):
            level = logging.WARNING if finding.gravity else logging.INFO
            log.log(level, str(finding), extra={"label": ""})  # the text names the severity
            if finding.severity == "critical":
                self.critical.append(finding.rule)
            self._alert(finding)
        replace_text(self._path, json.dumps(self.doctor.as_json(), indent=1))
