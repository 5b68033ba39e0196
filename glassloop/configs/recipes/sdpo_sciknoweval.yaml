# The reference run: SDPO on SciKnowEval's chemistry, with 32 prompts x 8 samples.
# For eight 80 GB GPUs. Not yet run at this size.
# The splits are the SDPO authors'. Get them with: git clone https://github.com/lasgroup/SDPO
extends: sdpo_gpu
data:
  train: SDPO/datasets/sciknoweval/chemistry/train.json
  eval: SDPO/datasets/sciknoweval/chemistry/test.json
reward: {name: choice}
rollout: {max_new_tokens: 8192}
eval: {samples_per_prompt: 16}
train: {steps: 100, lr: 1e-5, eval_every: 5}
