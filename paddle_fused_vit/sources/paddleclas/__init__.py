"""What PaddleClas and PaddleX leave: live layers, checkpoints, configs and exported folders."""
