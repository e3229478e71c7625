"""A model's files: finding them, their config and their tensors."""
