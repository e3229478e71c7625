"""What can be asked of a plugin: one spec and one kernel interface per operation."""
