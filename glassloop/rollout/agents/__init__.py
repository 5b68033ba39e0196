"""Trains an agent that owns its loop, through an OpenAI-style endpoint for chat completions."""
