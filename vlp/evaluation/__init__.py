"""Zero-shot evaluation, one file for each task. Under a launcher, the ranks split the work."""
