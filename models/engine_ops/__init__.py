"""The operations that only some architectures need, on the public API.

A module or package here has an operation's spec, its reference and its example inputs, and lists it in `OPS`.
`engine_models` has the layers that call them, and `engine_kernels` their Triton kernels.
"""
