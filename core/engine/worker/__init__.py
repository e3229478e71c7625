"""The process that owns the device: its start-up, its step loop and its messages."""
