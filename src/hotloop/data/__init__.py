"""From the user's files to batches of token ids. Nothing here imports PyTorch."""
