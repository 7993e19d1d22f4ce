"""The heads that give a mask for each query of a grounding decoder, and the parts that they share."""
