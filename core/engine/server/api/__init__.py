"""OpenAI's and Anthropic's formats: what each route takes, and how its reply is written."""
