"""The cache managers: one for each policy that a cache group can have."""
