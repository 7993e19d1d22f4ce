"""Masks for phrases: from a mask model that is prompted with boxes, or from a model that gives them itself."""
