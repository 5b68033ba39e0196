"""Scored groups in, numbers out."""
