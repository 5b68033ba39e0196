"""The code that runs inside `glassloop serve`, on top of vLLM's own server."""
