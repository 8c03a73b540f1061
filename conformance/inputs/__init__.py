"""The inputs of a user's model: drawn, or read from arrays and images."""
