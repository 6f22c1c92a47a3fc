"""One file with all that a stack needs on a machine with no network."""
