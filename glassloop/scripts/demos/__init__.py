"""The demos: real runs, and the numbers that each is about."""
