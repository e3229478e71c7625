"""The entry points of the OpenAI-compatible server."""
