"""What a served teacher's answers cost the training process: python -m benchmarks.served_teacher

A real server scores a tiny random model's tokens. The model's size does not change the answers'.
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving import served
from benchmarks.speed.workloads import Shape, write_model
from glassloop.configs.schema import TeacherConfig
from glassloop.console import library_output_to
from glassloop.rollout.engines import vllm_client
from glassloop.rollout.engines.scores import TopK, read_prompt_logprobs

SHAPE = Shape(64, 1, 64, 2, 1, 4096)
PROMPT, RESPONSE, K = 200, 500, 32


def read_plainly(content: bytes, samples: Any, k: int) -> list[TopK]:
    """With Python's own JSON reader, and a sort at each position."""
    found = []
    choices = sorted(json.loads(content)["choices"], key=lambda choice: choice["index"])
    for choice, (ids, count) in zip(choices, samples, strict=True):
        own, top_ids, top = [], [], []
        for entry, token in zip(choice["prompt_logprobs"][-count:], ids[-count:], strict=True):
            ranked = sorted(entry, key=lambda key: entry[key]["rank"])[:k]
            own.append(entry[str(token)]["logprob"])
            top_ids.append([int(key) for key in ranked])
            top.append([entry[key]["logprob"] for key in ranked])
        found.append(TopK(np.array(own, "f4"), np.array(top_ids, "i4"), np.array(top, "f4")))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=256)
    count = parser.parse_args().samples
    ids = np.random.default_rng(0).integers(SHAPE.vocabulary, size=(count, PROMPT + RESPONSE))
    samples = [(own, RESPONSE) for own in ids.tolist()]
    ways = {
        "JSON, read plainly": (False, read_plainly),
        "JSON, from any vLLM server": (False, read_prompt_logprobs),
        "Arrays, from `glassloop serve`": (True, None),
    }
    print("| Answers | The trainer's processor time, s | Ratio | Waiting, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        with library_output_to(None):
            write_model(SHAPE, Path(folder), on_gpu=False)
        with served(folder, "--vllm=--max-model-len 1024") as url:
            results, costs = [], []
            for name, (arrays, reader) in ways.items():
                config = TeacherConfig(url=url, model=folder, timeout_s=600)
                with closing(vllm_client.VllmClient(config)) as client:
                    client.sends_arrays, vllm_client.read_prompt_logprobs = arrays, reader
                    client.score(samples[:2], K)()
                    started, used = time.perf_counter(), time.process_time()
                    results.append(client.score(samples, K)())
                    costs.append(time.process_time() - used)
                    waited = time.perf_counter() - started
                print(f"| {name} | {costs[-1]:.2f} | {costs[0] / costs[-1]:.1f}x | {waited:.1f} |")
    for other in results[1:]:
        for ours, plain in zip(other, results[0], strict=True):
            np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=1e-4)
            np.testing.assert_allclose(ours.top_logprobs, plain.top_logprobs, atol=1e-4)


if __name__ == "__main__":
    main()
