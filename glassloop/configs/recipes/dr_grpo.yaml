# Dr. GRPO (arXiv:2503.20783): neither length nor the group's deviation scales a sample's weight.
# Add model.name, data.train and reward.name.
objective:
  aggregation: fixed_length
  normalize_advantages: false
