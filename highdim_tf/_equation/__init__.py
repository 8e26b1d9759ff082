"""The normalised form of a problem that all solvers use, as TensorFlow graph code."""
