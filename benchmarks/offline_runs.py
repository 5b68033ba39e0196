"""GRPO and GKD on a GPU, with nothing downloaded: python -m benchmarks.offline_runs GSM8K.jsonl

A student half learns the file's worked solutions by heart, and a teacher learns them well. Each
method must then teach the student the rest. This shows that training works, and no more.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}<answer>"
# Each model's width, and the loss at which its pretraining ends.
MODELS = {"student": (512, 0.05), "teacher": (768, 0.01)}
# With a cache of a fixed size, vLLM starts on a card that other processes are using too.
SHARING = [
    "rollout.gpu_memory_utilization=0.06",
    "rollout.engine_args.kv_cache_memory_bytes=2000000000",
]
COMMON = [
    *SHARING,
    "reward.name=math",
    "rollout={prompts_per_step: 64, max_new_tokens: 256}",
    "train={steps: 30, lr: 3e-5, micro_batch_tokens: 16384}",
    "eval={temperature: 1, samples_per_prompt: 2}",
    "run.wandb=off",
]
METHODS = {
    "grpo": ["rollout.samples_per_prompt=8"],
    "gkd": ["rollout.samples_per_prompt=4", "objective={policy_weight: 0, distill_weight: 1}"],
}
MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"


def pretrain(rows: Path, folder: Path) -> None:
    texts = [
        f"{row['question']}<answer>{row['answer']}<end>"
        for row in map(json.loads, rows.read_text().splitlines())
    ]
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, 4096, show_progress=False, special_tokens=["<end>", "<answer>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    )
    batch = tokenizer(texts, padding=True, return_tensors="pt").to("cuda")
    ids = batch["input_ids"]
    written = ((ids == 1).cumsum(1) - (ids == 1).long()) * batch["attention_mask"]
    labels = ids.masked_fill(written == 0, -100)
    for name, (width, target) in MODELS.items():
        torch.manual_seed(0)
        shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}
        config = LlamaConfig(**shape, num_attention_heads=width // 64, vocab_size=4096)
        config.bos_token_id, config.eos_token_id = None, 0
        model = AutoModelForCausalLM.from_config(config).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
        for _ in range(150):
            losses = []
            for part in torch.randperm(len(ids), device="cuda").split(64):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(ids[part], labels=labels[part]).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
            if torch.stack(losses).mean() < target:
                break
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def train(method: str, rows: Path, folder: Path, overrides: list[str]) -> str:
    settings = [f"model.name={folder}/student", f"data.train={rows}", f"data.eval={rows}"]
    settings += [f"teacher.model={folder}/teacher"] * (method == "gkd")
    settings += [*COMMON, *METHODS[method], *overrides, f"run.dir={folder / method}"]
    command = [sys.executable, "-m", "glassloop", "train", "grpo", *settings]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"The {method} run failed.")
    logged = list(map(json.loads, (folder / method / "metrics.jsonl").read_text().splitlines()))

    def values(ending: str) -> list[float]:
        return [value for row in logged for key, value in row.items() if key.endswith(ending)]

    accuracy = values(f"val-core/{rows.stem}/acc/mean@2")
    findings = json.loads((folder / method / "findings.json").read_text())["findings"]
    warnings = [finding["rule"] for finding in findings if finding["severity"] != "info"]
    return (
        f"| {method} | {accuracy[0]:.0%} to {accuracy[-1]:.0%} | {fmean(values(MISMATCH)):.2g} "
        f"| {(values('update_survival') or [0])[-1]:.2f} | {', '.join(warnings) or 'none'} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="JSON Lines with GSM8K's question and answer")
    parser.add_argument("--check", action="store_true", help="run glassloop check meanwhile")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs a GPU.")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        command = [sys.executable, "-m", "glassloop", "check", *SHARING]
        check = threads.submit(subprocess.call, command) if args.check else None
        pretrain(args.rows, Path(folder))
        torch.cuda.empty_cache()
        table = list(threads.map(lambda m: train(m, args.rows, Path(folder), args.set), METHODS))
    print("| Method | Accuracy | Mismatch | Survival | Warnings |\n|---|---|---|---|---|")
    print("\n".join(table))
    if check and check.result():
        sys.exit("glassloop check failed.")


if __name__ == "__main__":
    main()
