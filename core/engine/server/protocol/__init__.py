"""What the OpenAI and Anthropic routes share: request fields, limits, errors and the writers' base classes."""
