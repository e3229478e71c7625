"""Which card this machine has. The only part of the core that asks."""
