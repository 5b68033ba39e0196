# GSPO (arXiv:2507.18071): one ratio for each sequence, and so a much narrower clip.
# A method alone, for any hardware: add model.name, data.train and reward.name.
objective:
  ratio: sequence
  aggregation: sequence_mean
  clip_low: 3e-4
  clip_high: 4e-4
train:
  updates_per_step: 4  # with one update, the ratio is 1 and nothing is clipped
