"""Measurements for the docs. Run each from the project's root: python -m benchmarks.NAME DATA"""
