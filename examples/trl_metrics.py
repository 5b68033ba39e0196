"""glassloop's metrics on TRL's GRPOTrainer: python examples/trl_metrics.py [MODEL] [OUT_DIR]

TRL has no public hook for a batch's tensors, so this overrides private methods of TRL 1.20.
"""

import sys
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from glassloop.metrics import compute_metrics


class MonitoredTrainer(GRPOTrainer):
    def _calculate_rewards(self, *args: Any) -> torch.Tensor:
        self.rewards_by_function = super()._calculate_rewards(*args)  # gathered from every rank
        return self.rewards_by_function

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        mask = batch["completion_mask"]
        with torch.no_grad():  # with one update for each batch, TRL computes no old log-probs
            logprobs, entropy, _ = self._get_per_token_logps_and_entropies(
                self.model,
                torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
                torch.cat([batch["prompt_mask"], mask], dim=1),
                logits_to_keep=mask.shape[1],
                batch_size=self.args.per_device_train_batch_size,
                compute_entropy=True,
            )
        # A prompt's samples are adjacent in the batch of all ranks, of which this is one slice.
        mine = torch.arange(len(inputs)) + self.accelerator.process_index * len(inputs)
        rewards = self.rewards_by_function.cpu()[mine] * self.reward_weights.cpu()
        training = self.model.training
        metrics = compute_metrics(
            mask=mask,
            rewards=rewards.nansum(dim=1).masked_fill(rewards.isnan().all(dim=1), torch.nan),
            group_ids=mine // (self.num_generations if training else self.num_generations_eval),
            categories=[row.get("category") for row in inputs],
            old_logprobs=logprobs,
            rollout_logprobs=batch.get("sampling_per_token_logps"),  # only with vLLM
            ref_logprobs=batch.get("ref_per_token_logps"),
            entropy=entropy,
            advantages=batch["advantages"],
            prompt_lengths=batch["prompt_mask"].sum(dim=1),
            gather=gather_object,
        )
        for key, value in metrics.items():
            self._metrics["train" if training else "eval"][key].append(value)
        return batch


def names_the_answer(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(a in c[0]["content"]) for c, a in zip(completions, answer, strict=True)]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", out: str = "runs/trl") -> None:
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What number comes {side} {n}?"}],
            "answer": str(n + offset),
            "category": side,
        }
        for n in range(1, 9)
        for side, offset in (("after", 1), ("before", -1))
    ]
    gpu = torch.cuda.is_available()
    settings = GRPOConfig(
        out,
        max_steps=2,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=16,
        beta=0.01,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not gpu,
        bf16=gpu,
    )
    trainer = MonitoredTrainer(model, names_the_answer, settings, Dataset.from_list(rows))
    trainer.train()
    trainer.save_state()  # writes every step's metrics to trainer_state.json


if __name__ == "__main__":
    main(*sys.argv[1:])
