"""The engine's options and a request's sampling parameters. It imports no torch."""
