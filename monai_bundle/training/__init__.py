"""Fitting and evaluating models, and writing them as bundles."""
