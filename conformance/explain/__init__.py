"""Explains a failure: its cause, the op at fault, the smallest program, and a reproduction."""
