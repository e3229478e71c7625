"""What a model is made of: layers, checkpoint loading, quantization and reference kernels."""
