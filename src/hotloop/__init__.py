"""Train GPT-2 on GPU kernels written in Python."""
