"""Removing from a frame what could identify its patient."""
