"""Vision towers and their image processors: a file for each, on the parts in `layers`, `vit` and `processing`."""
