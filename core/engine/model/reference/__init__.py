"""Every operation in plain PyTorch: the CPU default, the last resort and the self-test's oracle."""
