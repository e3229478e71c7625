"""LoRA: the layer that holds adapters' slots, and the reader of PEFT's files."""
