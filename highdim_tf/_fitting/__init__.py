"""Fitting the approximation of u."""
