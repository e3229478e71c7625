"""Checkpoints, oracles and servers for the tests."""
