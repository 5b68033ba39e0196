"""The engines that generate tokens: vLLM in this process, a vLLM server, and transformers."""
