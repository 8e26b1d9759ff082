"""Densities with references that use neither particles nor this package."""
