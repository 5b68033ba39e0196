"""The processes in which rewards run, so that none can hang or crash the trainer."""
