"""The HTTP client of `engine chat` and `engine bench serve`. It works with any OpenAI server."""
