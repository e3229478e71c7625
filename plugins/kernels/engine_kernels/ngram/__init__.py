"""Triton kernels for hashed n-gram embeddings."""
