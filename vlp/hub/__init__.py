"""Models on disk: our folder format, and the weight layouts of other libraries."""
