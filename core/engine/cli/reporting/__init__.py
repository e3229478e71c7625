"""The parts of `engine report`."""
