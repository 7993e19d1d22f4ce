"""The on-disk cache of what frozen encoders compute (`train.cache_frozen`)."""
