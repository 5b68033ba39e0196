"""What `glassloop serve --rollout` adds to vLLM's routes. Both sides import this module."""

from dataclasses import dataclass

INFO_PATH = "/glassloop/info"
CLAIM_PATH = "/glassloop/claim"
RELEASE_PATH = "/glassloop/release"
RUN_HEADER = "X-Glassloop-Run"  # a random id, which is new each time that a run starts or resumes
TAKEN = 409  # the status for a run that does not hold the server
LEASE_S = 15.0  # A run that has been silent for so long no longer holds its servers.


@dataclass(frozen=True)
class Info:
    model: str  # the name that it was started with
    shape: dict[str, int | str]  # see `shape_of`
    fingerprint: list[float]  # its first weights' log-probs of `probes.FINGERPRINT`
    dtype: str
    device: str
    context: int
    workers: int  # the processes that receive weights
    holder: str | None  # the host and folder of the run that it serves
    yours: bool  # whether that is the run which asks
    uptime_s: float
    idle_s: float  # the part of that time in which it had nothing to sample


def shape_of(model_config: object) -> dict[str, int | str]:
    """Settings of a transformers config that tell models apart before any weights are loaded."""
    text = model_config.get_text_config()  # type: ignore[attr-defined]
    names = "model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
    return {name: getattr(text, name) for name in names if hasattr(text, name)}
