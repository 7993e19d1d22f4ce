"""Files to batches. Knows no model. Internal to vlp: its names may change between releases."""

__all__: list[str] = []
