"""Decides what each step computes. Lists and integers only: no tensors."""
