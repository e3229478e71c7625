"""vLLM's module paths, for scripts that start it with `python -m`."""
