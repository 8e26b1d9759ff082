"""The solution object: evaluation, plots, files and exports."""
