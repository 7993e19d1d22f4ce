"""Pseudo-labels: what to ask a teacher about an image, and what to make of its boxes."""
