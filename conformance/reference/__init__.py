"""Paddle's answer for a case, with what the budget needs, and the places where it is kept."""
