"""The checks, and the workers and comparisons that they share."""
