"""Speculative decoding: the code that runs any drafter, and the two bundled ones, which are a plugin like any other."""
