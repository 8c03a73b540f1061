"""Stores the results of past runs, and finds the regressions between two runs."""
