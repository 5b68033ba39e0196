"""Saving a run, resuming it, and ending it safely after a signal or a fault."""
