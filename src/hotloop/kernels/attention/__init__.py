"""Flash attention: a portable version, and a faster one for causal attention on Hopper.

Both read queries, keys and values in place, with sequences laid end to end, and both have three kernels.
Each kernel *owns* a tile of tokens and *streams* the tiles that these can see, or be seen by:

    forward      owns queries   streams keys and values       sums the output
    dQ           owns queries   streams keys and values       sums dQ
    dK and dV    owns keys      streams queries and dOutput   sums dK and dV

Backward thus recomputes the weights twice, but needs no atomics, and gives the same bits on every run.
"""
