"""Kernels that make one new token for each of a few texts.

Such a step is some sixty short kernels in a row, each bound by latency and not by arithmetic. So on Hopper they are
chained: each starts while the one before it still runs, and loads what does not depend on that one.
"""
