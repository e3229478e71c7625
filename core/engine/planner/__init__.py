"""From flags, config.json and a target to the plan, before any weight is read."""
