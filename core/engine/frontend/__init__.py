"""Text in and text out. Shared by `LLM` and the server, apart from the step loop."""
