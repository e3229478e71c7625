"""The Triton source. Whatever varies from step to step is a run-time value, so the set of builds is closed."""
