"""What a device owns and how work reaches it: the context, the tuner and CUDA graphs."""
