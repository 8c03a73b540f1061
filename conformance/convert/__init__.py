"""The `builtin` target's way from Paddle's saved program to ONNX. It never imports Paddle."""
