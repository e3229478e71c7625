"""The all-reduce between two sublayers, with the residual add and the norms that follow it."""
