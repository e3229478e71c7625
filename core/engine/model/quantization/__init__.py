"""How checkpoints store quantized weights. Kernels see only `WeightFormat` and `Matrix`."""
