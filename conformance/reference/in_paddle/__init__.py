"""The code that calls Paddle. All but `export` runs in the reference worker."""
