"""The body of each route, and what it asks of the engine."""
