"""Who runs in each step, on which pages. Plain Python: no JAX, no clocks, no randomness."""
