"""The layers that `engine.layers` exports."""
