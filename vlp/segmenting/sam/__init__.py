"""Masks with no training: Segment Anything (SAM) turns a grounding model's boxes into masks, as in Grounded-SAM."""
