"""report.html: findings, curves and trajectories in one file that needs no server."""
