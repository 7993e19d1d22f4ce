"""Towers: each turns its input into a pooled vector, tokens or feature maps, and any of them fits any method."""
