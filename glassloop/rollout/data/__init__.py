"""Files, hub ids and built-in tasks in, problems out."""
