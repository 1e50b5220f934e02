"""The author of imported pathology."""

PATHOLOGY_REVIEWER = "pathology import"
"""Stored as the reviewer. It contains a space, so no user can have this name."""
