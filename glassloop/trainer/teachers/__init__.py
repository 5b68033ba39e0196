"""The teachers, behind the one interface in `base.py`. No other folder knows their kinds."""
