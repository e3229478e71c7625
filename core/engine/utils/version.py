"""The release of the engine."""

__version__ = "0.1.0"
