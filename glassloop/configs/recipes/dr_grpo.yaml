# Dr. GRPO (arXiv:2503.20783): neither length nor a group's deviation scales a sample.
# A method alone, for any hardware: add model.name, data.train and reward.name.
objective:
  aggregation: fixed_length
  normalize_advantages: false
