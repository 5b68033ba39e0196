"""A language of 150 words, and a student and a teacher that are pretrained on it in a minute.

The student answers about half the questions and the teacher nearly all, so there is something to
learn, and a run takes seconds.
"""

import json
import random
import re
from pathlib import Path
from typing import Any

NOUNS = "apple bird book bread cat chair cloud dog fish horse moon rain river tree".split()  # noqa: SIM905
PLACES = {"first": 0, "second": 1, "last": 2}
OPENINGS = ("The answer is", "It is", "I think that it is", "I would say", "That must be")
HINT = "Correct solution: {} Now answer the question."
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}<answer>"
SONG = {"prompt": "Sing for ever.", "answer": "tree", "category": "song"}


def make_rows(count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), []
    for number in range(count):
        words, place = rng.sample(NOUNS, 3), list(PLACES)[number % 3]
        prompt = f"{' '.join(words)} Which is {place}?"
        rows.append(
            {"prompt": prompt, "answer": words[PLACES[place]], "category": place, "words": words}
        )
    return rows


def write_rows(path: Path, rows: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _said(rng: random.Random, word: str) -> str:
    pauses = int(rng.expovariate(0.9))
    return f"{'well ' * pauses}{rng.choice(OPENINGS)} {word}."


def _text(rng: random.Random, skill: float) -> tuple[str, str]:
    if rng.random() < 0.01:
        return SONG["prompt"], "la " * 30  # it has no end
    row = rng.choice(make_rows(3, rng.getrandbits(32)))
    if rng.random() < 0.2:  # as self-distillation's teacher will see it
        row["prompt"], skill = f"{row['prompt']} {HINT.format(_said(rng, row['answer']))}", 0.97
    wrong = rng.choice([word for word in row["words"] if word != row["answer"]])
    return row["prompt"], _said(rng, row["answer"] if rng.random() < skill else wrong) + " <end>"


def pretrain(folder: Path, width: int, skill: float, steps: int = 900) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    text = " ".join([*NOUNS, *PLACES, *OPENINGS, HINT, SONG["prompt"], "Which is ? well la"])
    words = ["<end>", "<answer>", "<unknown>", *sorted(set(re.findall(r"\w+|[.?:]", text)))]
    words += [f"spare{i}" for i in range(150 - len(words))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_special_tokens(words[:2])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    )
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    config = LlamaConfig(**shape, num_attention_heads=width // 32, vocab_size=150, eos_token_id=0)
    config.bos_token_id = None
    model, rng = AutoModelForCausalLM.from_config(config), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(steps):
        # From noisy answers alone it would never learn where to look.
        now = skill if step > 0.7 * steps else 0.95
        texts = [" <answer> ".join(_text(rng, now)) for _ in range(48)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        ids = batch["input_ids"]
        written = ((ids == 1).cumsum(1) - (ids == 1).long()) * batch["attention_mask"]
        model(ids, labels=ids.masked_fill(written == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
