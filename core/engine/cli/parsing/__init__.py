"""Reads options from flags and from a YAML file, in vLLM's spellings."""
