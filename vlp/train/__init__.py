"""The one training loop. Start it with `vlp train` or `accelerate launch -m vlp.train`."""
