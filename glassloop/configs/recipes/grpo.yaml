# GRPO with the schema's defaults. Add model.name, data.train and reward.name.
objective:
  aggregation: token_mean
  normalize_advantages: true
