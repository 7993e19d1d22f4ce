"""A model over HTTP. It fetches no URL and opens no path for a client."""
