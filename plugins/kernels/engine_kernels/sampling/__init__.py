"""Temperature, filters and the Gumbel draw."""
