"""Turns settings into jobs. Selecting runs nothing."""
