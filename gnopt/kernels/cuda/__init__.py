"""The CUDA twins of the Numba loops. CuPy compiles each on first use, with its sizes as constants."""
