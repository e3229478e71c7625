"""The compressor and compressed attention of `engine_ops.compressed`."""
