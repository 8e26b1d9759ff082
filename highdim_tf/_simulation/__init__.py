"""Path simulation: compiled kernels, their execution on devices, and the count of their work."""
