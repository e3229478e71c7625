"""An encoder's kernels: non-causal flash attention, add-and-norm, GELU and pooling."""
