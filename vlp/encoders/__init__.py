"""Towers: each turns its input into one pooled vector, and any of them fits any method."""
