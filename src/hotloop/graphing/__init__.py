"""`hotloop.graphed`: the capture and replay of the training step, for any function."""
