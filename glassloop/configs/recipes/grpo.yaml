# GRPO (arXiv:2402.03300), with the schema's defaults.
# A method alone, for any hardware: add model.name, data.train and reward.name.
objective:
  aggregation: token_mean
  normalize_advantages: true
