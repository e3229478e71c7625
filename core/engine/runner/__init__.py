"""Turns the scheduler's steps into work on the device."""
