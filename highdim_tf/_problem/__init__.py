"""The public classes with which users state a problem."""
