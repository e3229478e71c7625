"""The one place that knows how checkpoints store quantized weights. Plugins see only `WeightFormat`."""
