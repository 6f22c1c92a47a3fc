"""Fit a repository's requirements to a stack, so that no old pin stands in the way of a lock."""
