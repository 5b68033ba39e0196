"""Keeps data on disk, so that a rank holds little more than the row that it is working on."""
