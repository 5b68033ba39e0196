"""`glassloop check`: whether training works on this machine, and whether a config fits it."""
