"""Small, pure rules that read the metrics together and name a cause. No numpy, and no torch."""
