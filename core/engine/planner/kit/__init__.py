"""The conformance kit that `engine.testing` exports."""
