"""A policy loss: CISPO caps a token's ratio, where PPO would drop its gradient.

glassloop train quickstart objective.policy_loss=examples/policy_loss.py:cispo
"""


def cispo(tokens, config):
    """Returns a loss per token. The trainer applies the mask, importance weights and the mean."""
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    weight = ratio.clamp(max=config.ratio_bounds[1]).detach()
    return -weight * tokens.advantages * tokens.logprobs
