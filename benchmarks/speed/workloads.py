"""What both trainers are given: random models, made-up prompts, fixed lengths and one reward."""

import gc
import json
import random
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

SAMPLES = 8  # to a prompt
TAIL_EVERY, TAIL_FACTOR = 128, 35


@dataclass(frozen=True)
class Shape:
    """A Llama with a tied head."""

    width: int
    layers: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def kv_width(self) -> int:
        return self.width // self.heads * self.kv_heads

    @property
    def in_layers(self) -> int:
        return self.layers * self.width * (3 * self.mlp + 2 * self.width + 2 * self.kv_width)

    @property
    def in_head(self) -> int:
        return self.vocabulary * self.width


# Each student, and a teacher with three times its parameters.
MODELS = {
    "tiny": (Shape(64, 2, 128, 2, 1, 512), Shape(96, 3, 256, 3, 1, 512)),
    "12M": (Shape(256, 8, 1024, 4, 2, 16384), Shape(384, 12, 1792, 6, 2, 16384)),
    "48M": (Shape(512, 8, 1408, 8, 2, 49152), Shape(768, 14, 2560, 12, 4, 49152)),
    "1.5B": (Shape(1536, 28, 8960, 12, 2, 151936), Shape(2560, 36, 13184, 20, 4, 151936)),
}


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int = 296
    response_tokens: int = 235
    unanimous: float = 0.0  # the share of each step's groups
    teacher: bool = False
    tail: bool = False
    turns: int = 1  # each of `response_tokens`, with a call of `SlowTool` between them

    @property
    def longest(self) -> int:
        return self.response_tokens * (TAIL_FACTOR if self.tail else 1)

    @property
    def lengths(self) -> list[int]:
        """Of a step's responses."""
        return [self.length(i) for i in range(self.prompts * SAMPLES)]

    def length(self, sample: int) -> int:
        return self.response_tokens if sample % TAIL_EVERY else self.longest


ON_GPU = {
    "grpo": Workload(32),
    "late": Workload(32, unanimous=0.7),
    "gkd": Workload(32, teacher=True),
    "long": Workload(32, 100, 2000),
    "tail": Workload(32, tail=True),
}
ON_CPU = {
    "grpo": Workload(4),
    "late": Workload(10, unanimous=0.7),
    "gkd": Workload(2, teacher=True),
    "long": Workload(1, 100, 2000),
    "tail": Workload(16, 74, 59, tail=True),  # a quarter of the lengths
}


def reward(response: str, answer: Any, row: dict[str, Any]) -> float:
    return 1.0 if answer == "unanimous" else zlib.crc32(response.encode()) / 2**32


class SlowTool:
    """A call's time is log-normal, with a median of 0.3 s. One in a hundred takes 10 to 30 s.

    The times follow from the row and the episode's number, so every run gets the same ones.
    """

    episodes: ClassVar[Counter[str]] = Counter()

    def __init__(self, row: dict[str, Any]) -> None:
        self.episodes[row["prompt"]] += 1
        self._rng = random.Random(f"{row['prompt']}/{self.episodes[row['prompt']]}")
        self._calls_left = row["turns"] - 1

    def reset(self) -> None:
        return None

    def step(self, text: str) -> tuple[str, bool, dict[str, Any]]:
        if not self._calls_left:
            return "", True, {}
        self._calls_left -= 1
        time.sleep(min(0.3 * self._rng.lognormvariate(0, 1.5), 30))
        return " t1 t2 t3 ", False, {}


def write_model(shape: Shape, folder: Path, on_gpu: bool) -> None:
    """With a tokenizer whose words are t0, t1, ..., so that nothing is downloaded."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    config = LlamaConfig(
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
        max_position_embeddings=32768,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    with torch.device("cuda" if on_gpu else "cpu"):  # a CPU takes minutes to draw billions
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    if on_gpu:
        gc.collect()
        torch.cuda.empty_cache()
    words = {"<end>": 0} | {f"t{i}": i for i in range(1, shape.vocabulary)}
    core = Tokenizer(models.WordLevel(words, "<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained(folder)


def write_rows(workload: Workload, steps: int, vocabulary: int, path: Path) -> None:
    """No prompt comes twice, so that no cache saves either side any work."""
    rng, unanimous = random.Random(0), int(workload.unanimous * workload.prompts)
    with path.open("w") as file:
        for number in range(steps * workload.prompts):
            words = (f"t{rng.randrange(1, vocabulary)}" for _ in range(workload.prompt_tokens))
            answer = "unanimous" if number % workload.prompts < unanimous else "mixed"
            row = {"prompt": " ".join(words), "answer": answer, "turns": workload.turns}
            print(json.dumps(row), file=file)
