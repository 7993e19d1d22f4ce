"""Readers of label maps and of COCO panoptic."""
