"""Triton kernels for residuals of several streams."""
