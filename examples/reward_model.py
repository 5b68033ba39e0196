"""A reward model. Each rank loads it once, and it scores a whole group in one batch.

glassloop train quickstart reward.name=examples/reward_model.py:RewardModel reward.args.model=MODEL
"""

import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class RewardModel:
    def __init__(self, model: str) -> None:
        device = f"cuda:{os.getenv('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(model, padding_side="right")
        self.model = AutoModelForSequenceClassification.from_pretrained(model).to(device)
        # The model reads its score at the last token that is not padding.
        self.model.config.pad_token_id = self.tokenizer.pad_token_id

    @torch.no_grad()
    def __call__(self, completions: list, messages: list[list[dict]]) -> list[float]:
        """`messages` holds each whole conversation, which ends with its completion."""
        batch = self.tokenizer.apply_chat_template(
            messages, padding=True, return_dict=True, return_tensors="pt"
        )
        return self.model(**batch.to(self.model.device)).logits[:, 0].tolist()
