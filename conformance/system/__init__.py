"""Files and processes, with nothing of Paddle or TensorRT in them."""
