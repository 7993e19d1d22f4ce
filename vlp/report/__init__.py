"""A run's report, and the comparison of several. Internal to vlp."""
