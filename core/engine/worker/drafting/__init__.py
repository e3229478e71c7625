"""Speculative decoding's drafters, which guess the tokens that a step then verifies."""
