"""Environments, which reply to the model between its turns, and the built-in tools."""
