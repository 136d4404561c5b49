"""Matrix products with fused epilogues: a portable kernel, a Hopper kernel, and the choice between them and cuBLAS."""
