"""The HTTP process: its port, guards, routes, metrics and shutdown."""
