"""The page of `vlp eval --report`."""
