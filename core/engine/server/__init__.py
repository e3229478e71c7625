"""The HTTP server: its port, middleware, routes, metrics and shutdown."""
