"""LoRA's kernels."""
