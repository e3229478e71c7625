"""The minimal core: the hooks, and the types that plugins and the engine exchange."""
