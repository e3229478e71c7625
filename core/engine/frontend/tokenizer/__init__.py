"""Text to tokens and back, from each kind of tokenizer file."""
