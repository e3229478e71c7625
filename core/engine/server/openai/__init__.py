"""OpenAI's API: completions, chat, responses and embeddings, and vLLM's routes for tokens, scores and LoRA."""
