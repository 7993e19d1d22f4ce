"""Writes a model's boxes as pre-labels, in the formats that annotation tools import. Knows no model."""
