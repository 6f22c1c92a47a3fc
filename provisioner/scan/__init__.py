"""Read a repository: its files, requirements, imports and extensions. None of its code runs."""
