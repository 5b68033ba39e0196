"""A reward: a right answer earns 1, and each word costs a little.

glassloop train quickstart reward.name=examples/reward.py:brief
"""


def brief(response: str, answer: object, row: dict) -> dict:
    words = [word.strip(".,!?").lower() for word in response.split()]
    correct = str(answer).lower() in words
    # Any further number is logged, here as reward/words.
    return {"reward": correct - 0.02 * len(words), "correct": correct, "words": len(words)}
