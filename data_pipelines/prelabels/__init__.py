"""Writes a model's boxes and masks as pre-labels, in the formats that annotation tools import. Knows no model."""
