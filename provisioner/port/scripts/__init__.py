"""Find where the rules apply in build scripts."""
