"""Rewards, and the processes that run them under a deadline."""
