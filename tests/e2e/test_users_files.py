"""Four trainers' layouts, saved in four ways, in one real run."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.runs import read_samples, train

pytestmark = pytest.mark.slow

ASKED = [{"role": "user", "content": "Café: 3 + 4?"}]
ROWS = {
    "verl": {
        "data_source": "verl",
        "prompt": ASKED,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "extra_info": {"index": 41, "tools_kwargs": {"calc": {"create_kwargs": {"n": 1}}}},
    },
    "trl": {"Prompt": "Café: 3 + 4?", "SOLUTION": "007", "task": "math"},
    "swift": {
        "messages": [*ASKED, {"role": "assistant", "content": "7"}],
        "solution": 12345678901234567890123,
        "teacher_prompt": "It is 7.",
    },
    "slime": {"prompt": ASKED, "label": "007", "metadata": {"source_name": "slime"}, "tools": []},
}


def test_they_train_together_and_every_column_reaches_the_reward(models, tmp_path):
    pq.write_table(pa.Table.from_pylist([ROWS["verl"]]), tmp_path / "verl.parquet")
    table = f"Week 3\r\n\r\n{';'.join(ROWS['trl'])}\r\n{';'.join(ROWS['trl'].values())}\r\n"
    (tmp_path / "trl.csv").write_bytes(table.encode("cp1252"))
    (tmp_path / "swift.jsonl").write_text(json.dumps([ROWS["swift"]]), "utf-16")
    (tmp_path / "slime.json").write_text(f"\n{json.dumps(ROWS['slime'])}\n\n", "utf-8-sig")
    files = ", ".join(map(str, tmp_path.iterdir()))
    (tmp_path / "echo.py").write_text(
        "import json\ndef f(response, answer, row):\n"
        "    return {'reward': len(response) % 2, 'feedback': json.dumps(row)}"
    )
    task = [f"model.name={models()}", f"data.train=[{files}]", f"reward.name={tmp_path}/echo.py:f"]
    settings = "rollout={prompts_per_step: 4, max_new_tokens: 8}", "train.steps=1"
    samples = read_samples(train(task, tmp_path / "run", *settings), 1)
    assert {s["source"]: json.loads(s["feedback"]) for s in samples} == ROWS
    assert {s["prompt"] for s in samples} == {"<s>user: Café: 3 + 4?\nassistant:"}
    assert {s["answer"] for s in samples} == {"007", "12345678901234567890123"}
