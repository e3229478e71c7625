"""Structured output with llguidance: from a request to a grammar, and from a grammar to masks. No tensors."""
