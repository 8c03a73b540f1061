"""Runs the selected jobs, and records their results."""
