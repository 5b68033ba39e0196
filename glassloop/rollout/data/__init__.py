"""Loads problems from files, hub data sets and built-in tasks."""
