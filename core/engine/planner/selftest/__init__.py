"""Tries each planned kernel against the reference, in child processes."""
