"""Structured output in the frontend: turns a request into an llguidance grammar, and checks that it compiles."""
