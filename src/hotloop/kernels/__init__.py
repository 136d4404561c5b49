"""The GPU kernels, in Triton and Gluon. Each file has its kernels first and their launchers after."""
