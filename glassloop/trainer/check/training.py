"""The checks of the trainer, on the tiny run: its gradient, and its checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from glassloop.configs.schema import Config
from glassloop.trainer.check.trial import Trial, Verdict
from glassloop.trainer.model import lora
from glassloop.trajectory import Group

# The relative error of a gradient that rounding explains.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.06}


def check_gradient(trial: Trial) -> Verdict:
    """It must be the first update, in which AdamW moves a weight by lr g / (|g| + eps)."""
    groups, train = _sample(trial), trial.config.train
    before = _masters(trial)
    trial.update(groups)
    moves = (_flat(before) - _flat(_masters(trial))) / train.lr
    trial.sync()
    found = train.eps * moves / (1 - moves.abs())
    error = _error(found, plain_gradient(trial.config, before, groups))
    limit = TOLERANCE[trial.policy.model.dtype]
    return Verdict(
        error <= limit,
        f"The gradient of GRPO plus distillation differs from the plain computation's by "
        f"{error:.2g} of its size (limit {limit:g}).",
    )


def plain_gradient(config: Config, weights: dict[str, Tensor], groups: Sequence[Group]) -> Tensor:
    """In float64 on the CPU, one sample at a time, by the models' own forward passes."""
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, attn_implementation="eager")
        for name in (config.model.name, config.teacher.model)
    )
    if config.model.lora_rank:
        lora.add_adapters(student, config)
    student.load_state_dict(weights, strict=False)
    samples = [(group.prompt_ids.tolist(), t) for group in groups for t in group.trajectories]
    tokens = sum(len(t.response_ids) for _, t in samples)

    def logits(model: Any, prompt: list[int], response: list[int]) -> Tensor:
        return model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]

    for prompt, trajectory in samples:
        response = trajectory.response_ids.tolist()
        ours = logits(student, prompt, response)
        theirs = logits(teacher, prompt, response).detach()
        logprobs = (ours / config.rollout.temperature).log_softmax(-1)
        policy_loss = -trajectory.advantage * logprobs[range(len(response)), response].sum()
        reverse_kl = (ours.softmax(-1) * (ours.log_softmax(-1) - theirs.log_softmax(-1))).sum()
        ((policy_loss + reverse_kl) / tokens).backward()
    return _flat({name: student.get_parameter(name).grad for name in weights})


def check_checkpoint(trial: Trial) -> Verdict:
    """Save, update, restore and update again. The second update needs AdamW's moments too."""
    groups, saved, folder = _sample(trial), _masters(trial), trial.save()
    trial.update(groups)
    first = _flat(_masters(trial)) - _flat(saved)
    trial.policy.optimizer.load(folder)
    restored = _flat(_masters(trial))
    trial.update(groups)
    error = _error(_flat(_masters(trial)) - restored, first)
    trial.sync()

    (file,) = folder.glob("*.safetensors")
    if not torch.equal(_flat(load_file(file)).sort().values, _flat(saved).sort().values):
        return Verdict(False, f"{file.name} does not hold the weights that were saved.")
    if not torch.equal(restored, _flat(saved)):
        return Verdict(False, "The restored weights are not those that were saved.")
    limit = TOLERANCE[trial.policy.model.dtype]
    return Verdict(
        error <= limit,
        f"The weights come back exactly, and the next update differs by {error:.2g} of its size "
        f"(limit {limit:g}).",
    )


def _sample(trial: Trial) -> list[Group]:
    """Uneven lengths, in groups that do not divide over several ranks."""
    longest = trial.task.train.longest
    prompts = [trial.prompt(longest - 7 * (i % 4)) for i in range(2 * trial.cluster.size + 1)]
    return trial.sample(prompts, [90, 41, 1, 67])


def _masters(trial: Trial) -> dict[str, Tensor]:
    weights = trial.policy.optimizer.master_weights(trial.policy.model)
    return {name: tensor.to("cpu", torch.float64, copy=True) for name, tensor in weights}


def _flat(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.double().flatten() for tensor in tensors.values()])


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
