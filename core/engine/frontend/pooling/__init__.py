"""Embeddings and scores: from texts to prompts, and from the engine's vectors to results."""
