"""Name the cause of a failed build from its log."""
