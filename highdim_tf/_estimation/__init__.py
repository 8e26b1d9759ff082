"""Monte Carlo estimators of u and its derivatives, with error bounds."""
