"""Runs over time: where they are kept, and what counts as a regression between two of them."""
