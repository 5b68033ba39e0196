# DAPO (arXiv:2503.14476): a higher upper clip, refills and a length penalty.
# A method alone, for any hardware: add model.name, data.train and reward.name.
rollout:
  max_new_tokens: 1024
  max_refills: 4
reward:
  overlong_buffer: 200  # about a fifth of the limit
objective:
  clip_low: 0.2
  clip_high: 0.28
train:
  updates_per_step: 4  # with one update, the ratio is 1 and nothing is clipped
