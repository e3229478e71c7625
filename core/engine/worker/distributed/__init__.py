"""Many GPUs: which rank does what, and how ranks exchange tensors."""
