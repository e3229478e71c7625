"""Pictures, from the parts of a request to the pixels and tokens that the engine takes."""
