"""Webdataset tar shards: finding, indexing, reading and writing them."""
