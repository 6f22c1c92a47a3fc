"""Find what old sources need of a stack, and edit them to fit a newer one."""
