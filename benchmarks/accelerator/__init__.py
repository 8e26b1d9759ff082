"""Time the solver's step kernels on an accelerator that has JAX and no TensorFlow."""
