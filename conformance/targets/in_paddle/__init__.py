"""The code that `paddle_trt_runner` runs in the user's interpreter.

It must work on Python 3.8, and may import only Paddle, NumPy and this package. The suite's own process imports it too,
so Paddle is imported inside functions.
"""
