"""OpenAI's API: completions, chat completions and responses, and vLLM's /tokenize."""
