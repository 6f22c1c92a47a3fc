"""The commands, in groups. Each parses its options, calls a workflow, and prints the result."""
