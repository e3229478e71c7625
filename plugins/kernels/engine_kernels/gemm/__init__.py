"""GEMV and GEMM, for dense and quantized weights."""
