"""The frontend: tokenizer, chat templates and the client of the worker processes. `LLM` and the server share it."""
