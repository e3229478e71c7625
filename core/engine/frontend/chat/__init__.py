"""From a conversation to a prompt, and from the model's text back to reasoning, content and tool calls."""
