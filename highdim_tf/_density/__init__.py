"""Densities of populations, from weighted particles that move forward in time."""
