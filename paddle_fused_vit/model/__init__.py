"""What a model is and computes, as plain data. Nothing here needs Paddle or the compiled core."""
