"""Mean fields and sigma(u): fixed points around the solve of an ordinary equation."""
