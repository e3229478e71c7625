"""Sparse attention: index keys, scoring, top-k, and attention over the listed slots."""
