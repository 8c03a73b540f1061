"""Generates programs of several ops from the op records. `reference.drawing` tries them in Paddle."""
