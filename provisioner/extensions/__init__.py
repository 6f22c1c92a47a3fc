"""Build extensions: from a source to a wheel that is installed and imports."""
