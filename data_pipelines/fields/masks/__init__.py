"""The masks field: run lengths, their storage and geometry, and how they are drawn."""
