"""The residual add and the norms that follow an all-reduce."""
