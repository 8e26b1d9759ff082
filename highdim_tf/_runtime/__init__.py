"""The state of a running solve: work budget, checkpoints and progress reporting."""
