"""A policy loss: CISPO caps a token's ratio, where PPO would drop its gradient.

glassloop train quickstart objective.policy_loss=examples/policy_loss.py:cispo
"""


def cispo(tokens, config):
    """One loss for each token. The trainer masks, corrects for the engine and takes the mean."""
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    weight = ratio.clamp(max=config.ratio_bounds[1]).detach()
    return -weight * tokens.advantages * tokens.logprobs
