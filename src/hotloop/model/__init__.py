"""GPT-2: its shape, its parameters, and its forward and backward passes."""
