"""At start-up, find the fastest `ForwardMode` that agrees with the model's own forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassloop.configs.schema import TrainConfig
from glassloop.distributed import Cluster
from glassloop.errors import UserError
from glassloop.trainer.model.attention import can_train_with_flex
from glassloop.trainer.model.head import HeadLoss
from glassloop.trainer.model.logprob_model import ForwardMode, LogprobModel
from glassloop.trainer.model.packing import PackedRow, fed, pack, sample_of

# The largest mean gap in log-prob that rounding explains, without and with shared prompts.
TOLERANCE = {
    torch.float32: (1e-4, 1e-4),
    torch.float16: (0.003, 0.015),
    torch.bfloat16: (0.02, 0.1),
}
# A model too large for one device is tried on this many layers, or enough to have each kind.
FEW_LAYERS = 4
# The probe uses real text, since a trained model's rounding errors are much larger on noise.
TEXT = (
    "A baker makes 24 loaves in the morning and 18 in the afternoon. She sells each loaf for 3 "
    "dollars and gives the last 2 to her neighbour. First add the two batches, which makes 42 "
    "loaves. Then take away the gift, which leaves 40. At 3 dollars each, she earns 120 dollars. "
)
# The lengths of each group's prompt and responses. Together they exceed one flex attention tile.
SHAPES = [(20, (30, 9, 24)), (11, (17, 28))]


def take_best_route(
    scorer: LogprobModel, tokenizer: Any, cluster: Cluster, config: TrainConfig
) -> str:
    """Switch the scorer to the fastest mode that works on every rank, and say which and why."""
    if not config.fast_path:
        return f"{scorer.route.value}, because train.fast_path is off"
    on_host = scorer.model.device.type != cluster.device.type
    # The probe runs at temperature 1, since a low one would magnify the rounding errors.
    temperature, scorer.temperature = scorer.temperature, 1.0
    with first_layers_on(cluster.device, scorer) if on_host else nullcontext():
        fault = _checker(scorer, tokenizer)
        found = cluster.gather(_choose(scorer, fault))
        route, reason = max(found, key=lambda choice: list(ForwardMode).index(choice[0]))
        note = reason and f", because {reason}"
        by_default = cluster.device.type == "cuda" and config.zero_stage < 3
        if route.shares_prompts and (by_default if config.compile is None else config.compile):
            scorer.set_compiled(True)
            if reason := max(cluster.gather(fault(route))):
                scorer.set_compiled(False)
            note += f"; not compiled ({reason})" if reason else "; compiled"
        scorer.take(route)
    scorer.temperature = temperature
    return route.value + note


@contextmanager
def first_layers_on(device: torch.device, scorer: LogprobModel) -> Iterator[None]:
    """Cut a model that waits in host memory down to its first layers, and put it on the device.

    Which route works depends on the device, and the later layers only repeat the first ones.
    """
    model, layers = scorer.model, scorer.layers()
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or []
    kept = max([FEW_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and list(m) == layers]
    home, spared = model.device, layers[kept:]
    for stack in stacks:
        del stack[kept:]
    try:
        model.to(device if layers and stacks else home)
        yield
    finally:
        model.to(home)
        for stack in stacks:
            stack.extend(spared)


def _checker(scorer: LogprobModel, tokenizer: Any) -> Callable[[ForwardMode], str]:
    """Return a function that says what is wrong with a mode, or "" if nothing is."""
    text = np.resize(tokenizer.encode(TEXT, add_special_tokens=False), 64)
    groups = [
        [sample_of(text[:prompt], text[prompt + i :][:size]) for i, size in enumerate(sizes)]
        for prompt, sizes in SHAPES
    ]
    expected, _ = _logprobs(scorer, ForwardMode.PLAIN, groups)
    if scorer.model.dtype == torch.float16 and not expected.isfinite().all():
        raise UserError(
            f"The activations of {scorer.model.name_or_path} overflow float16. "
            "Set model.dtype=bfloat16 or float32."
        )

    def fault(route: ForwardMode) -> str:
        try:
            found, leaks = _logprobs(scorer, route, groups)
        except Exception as error:  # Whatever failed, a slower mode may work.
            return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        gap = float((found - expected).abs().mean())
        if not gap <= TOLERANCE[scorer.model.dtype][route.shares_prompts]:
            return f"log-probs differ from the model's own by {gap:.2g}"
        return "one response affects the next" if leaks else ""

    return fault


def _choose(scorer: LogprobModel, fault: Callable[[ForwardMode], str]) -> tuple[ForwardMode, str]:
    """Return the fastest mode that works, and the reason why a faster one does not."""
    if reason := fault(ForwardMode.ROWS):
        return ForwardMode.PLAIN, f"its head is not a plain linear layer ({reason})"
    # A short probe cannot show a limit that only long samples reach, such as attention in chunks.
    kinds = set(getattr(scorer.model.config.get_text_config(), "layer_types", None) or ())
    if unusual := kinds - {"full_attention", "sliding_attention"}:
        return ForwardMode.ROWS, f"its {', '.join(sorted(unusual))} layers cannot share a prompt"
    if reason := fault(ForwardMode.SHARED):
        return ForwardMode.ROWS, f"its layers do not keep packed samples apart ({reason})"
    if not can_train_with_flex(scorer.model.device):
        return ForwardMode.SHARED, ""
    if reason := fault(ForwardMode.FLEX):
        return ForwardMode.SHARED, f"flex attention does not work for it ({reason})"
    return ForwardMode.FLEX, ""


def _logprobs(
    scorer: LogprobModel, route: ForwardMode, groups: list[PackedRow]
) -> tuple[Tensor, bool]:
    """Return the log-probs, and whether later samples have a gradient at the first response.

    That gradient must be exactly 0, so it shows a leak that bfloat16's noise would otherwise hide.
    """
    scorer.take(route)
    if not route.shares_prompts:
        rows = [[sample] for group in groups for sample in group]
        with torch.no_grad():
            return scorer(pack(rows, False, scorer.model.device))[0][0], False
    embedded: list[Tensor] = []
    first = groups[0][0]
    later = HeadLoss(lambda out: out["logprobs"][len(first.response_ids) :].sum(), tokenwise=True)

    def watch(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())  # Under LoRA it would have no gradient.
        return embedded[-1].clone()

    with scorer.model.get_input_embeddings().register_forward_hook(watch):
        columns, loss = scorer(pack(groups, True, scorer.model.device), None, later)
    (gradient,) = torch.autograd.grad(loss, embedded[0])
    return columns[0], bool(gradient[0, len(first.prompt_ids) :][: fed(first)].any())
