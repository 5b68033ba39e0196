"""The built-in rewards, and the worker processes that run any reward under a deadline."""
