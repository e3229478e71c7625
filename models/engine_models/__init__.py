"""The architectures that come with the engine. They are found through `engine_models.plugin`."""

__all__: list[str] = []
