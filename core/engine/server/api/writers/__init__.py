"""Replies in each route's format, whole or as a stream."""
