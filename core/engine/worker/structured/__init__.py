"""Structured output on the worker: grammars, and the token masks that they give."""
