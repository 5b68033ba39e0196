"""Removes a model's thinking, for the rewards, the tool calls and self-distillation's hints."""

import re


def without_thinking(text: str) -> str:
    """The text outside its thinking blocks, with Unix line ends. Empty if one is never closed."""
    text = text.replace("[THINK]", "<think>").replace("[/THINK]", "</think>")  # Mistral's tags
    if text.rfind("<think>") > text.rfind("</think>"):
        return ""
    text = re.sub(r"(?s)<think>.*?</think>", "\n", text)
    # Some chat templates open the block in the prompt, so the response holds only its closing tag.
    return text.rpartition("</think>")[2].replace("\r\n", "\n")
