"""What a rule finds, and how a rule is declared."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from glassloop.metrics.diagnosis.history import History

Severity = Literal["info", "warning", "critical"]
SEVERITIES = ("info", "warning", "critical")


@dataclass(frozen=True)
class Finding:
    severity: Severity
    summary: str
    cause: str
    advice: str
    # By the log's key: its recent value, and under "KEY before" what it is compared with.
    evidence: dict[str, float] = field(default_factory=dict)
    kind: str = ""  # which of the rule's causes
    subject: str = ""  # a category or a source, where each gets its own finding
    rule: str = ""
    step: int = 0

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"the severity is {self.severity!r}, not {', '.join(SEVERITIES)}")

    @property
    def gravity(self) -> int:
        return SEVERITIES.index(self.severity)

    def __str__(self) -> str:
        numbers = ", ".join(f"{key} {value:.4g}" for key, value in self.evidence.items())
        return (
            f"[{self.severity}] {self.rule} at step {self.step}: {self.summary}\n"
            f"  Likely cause: {self.cause}\n  What to do: {self.advice}\n  Evidence: {numbers}"
        )


Judge = Callable[[History], Iterator[Finding]]


@dataclass(frozen=True)
class Rule:
    """The judge's name is the rule's id, and its docstring the entry in docs/rules.md."""

    judge: Judge
    needs: tuple[str, ...]  # any one of these, each being signals with spaces between
    steps: int  # of a log, before it can judge
    cleared: Callable[[History], bool] | None = None  # see `withdrawn_once`

    @property
    def name(self) -> str:
        return self.judge.__name__

    def __call__(self, history: History) -> Iterator[Finding]:
        return self.judge(history)

    def applies(self, history: History) -> bool:
        return any(all(map(history.has, signals.split())) for signals in self.needs)


def rule(*needs: str, steps: int = 1) -> Callable[[Judge], Rule]:
    """Declares a generator of findings, with the signals or logged keys that it reads."""
    if not needs or not all(isinstance(need, str) for need in needs):
        raise TypeError('name the keys that it reads, as in @rule("reward/raw_reward")')
    return lambda judge: Rule(judge, needs, steps)


def withdrawn_once(cleared: Callable[[History], bool]) -> Callable[[Rule], Rule]:
    """For a rule that has to speak before the run can show it wrong."""
    return lambda declared: replace(declared, cleared=cleared)


def recent(history: History, *names: str, steps: int = 1) -> dict[str, float]:
    """Evidence: the mean of each of these signals that the log has, over the last steps."""
    return {history[name].key: history[name][-steps:].mean for name in names if history[name]}
