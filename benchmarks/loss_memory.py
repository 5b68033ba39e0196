"""The distillation loss's peak memory at a vocabulary of 152k: python benchmarks/loss_memory.py

Each row is a process of its own. It runs a small random student and teacher through the trainer's
own update, and reports how far the resident memory rose above its level after a tiny update.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

VOCABULARY, PROMPT, USUAL = 151_936, 296, 235
# Samples, response tokens, and the chunk; None is the model's own full logits.
ROWS = [
    (1, USUAL, None),
    (1, 4 * USUAL, None),
    (1, USUAL, 128),
    (1, 10 * USUAL, 128),
    (2, 10 * USUAL, 128),
    (1, 10 * USUAL, 32),
    (1, 10 * USUAL, 512),
]


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def measure(folder: str, samples: int, length: int, chunk: int | None) -> int:
    import numpy as np

    from glassloop import load_config
    from glassloop.clock import Clock
    from glassloop.distributed import join_cluster
    from glassloop.rollout.tokenizer import ChatTokenizer
    from glassloop.trainer.model.policy import Policy
    from glassloop.trainer.teachers.local import LocalTeacher
    from glassloop.trainer.update import Updater
    from glassloop.trajectory import Group, Problem, Trajectory

    settings = [
        f"model.name={folder}/student",
        f"teacher.model={folder}/teacher",
        "objective={policy_weight: 0, distill_weight: 1}",
        f"train={{fast_path: {bool(chunk)}, head_chunk_tokens: {chunk or 1}}}",
        "train.micro_batch_tokens=16384",
    ]
    cluster, rng = join_cluster(), np.random.default_rng(0)
    config, real = load_config(None, settings), load_config("quickstart")
    chat = ChatTokenizer(real.model, real.data)
    updater = Updater(Policy(config, cluster, chat.tokenizer), LocalTeacher(config, cluster, chat))

    def train_on(count: int, prompt: int, size: int) -> None:
        responses = rng.integers(VOCABULARY, size=(count, size), dtype=np.int32)
        mask, problem = np.ones(size, bool), Problem("0", "made", None, "", None, {})
        members = [Trajectory(i, "", ids, None, mask, "stop", 0) for i, ids in enumerate(responses)]
        group = Group("0", problem, rng.integers(VOCABULARY, size=prompt), members)
        updater.update([group], 1, Clock(cluster))

    train_on(1, 2, 2)  # creates the optimizer's state
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident("VmRSS")
    train_on(samples, PROMPT, length)
    return resident("VmHWM") - before


def main() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    print("| Samples x tokens | Chunk | One float32 copy of all logits | Peak rise |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, width in (("student", 64), ("teacher", 128)):
            shape = LlamaConfig(
                vocab_size=VOCABULARY,
                hidden_size=width,
                intermediate_size=2 * width,
                num_hidden_layers=2,
                num_attention_heads=2,
                max_position_embeddings=4096,
                tie_word_embeddings=True,
            )
            LlamaForCausalLM(shape).save_pretrained(f"{folder}/{name}")
        for samples, length, chunk in ROWS:
            command = [sys.executable, __file__, json.dumps([folder, samples, length, chunk])]
            rise = int(subprocess.check_output(command, text=True).splitlines()[-1])
            print(
                f"| {samples} x {length} | {chunk or 'none'} "
                f"| {samples * length * VOCABULARY * 4 / 2**30:.2f} GiB | {rise / 2**30:.2f} GiB |",
                flush=True,
            )


if __name__ == "__main__":
    print(measure(*json.loads(sys.argv[1]))) if sys.argv[1:] else main()
