"""The other end of the wire, for `engine chat` and `engine bench serve`. It works with any OpenAI server."""
