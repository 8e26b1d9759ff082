"""The three solvers and their adaptive controller."""
