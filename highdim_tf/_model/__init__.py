"""The approximation of u, as Keras layers."""
