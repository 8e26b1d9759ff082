"""Types, validation, errors, file access and frozen graphs."""
