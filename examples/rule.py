"""A diagnosis rule: its findings reach the console, wandb and the report.

glassloop train quickstart metrics.rules=examples/rule.py:too_curt
glassloop diagnose RUN_DIR --rule examples/rule.py:too_curt
"""

from glassloop import Finding, rule

LENGTH = "response_stats/response_len"


@rule(LENGTH, steps=2)
def too_curt(history):
    recent = history[LENGTH][-2:]
    if max(recent.values) < 16:
        yield Finding(
            "warning",
            summary=f"Responses have only {recent.mean:.0f} tokens.",
            cause="The model answers without reasoning, or has no room to.",
            advice="Ask for reasoning in data.system, and raise rollout.max_new_tokens.",
            evidence={LENGTH: recent.mean},
        )
