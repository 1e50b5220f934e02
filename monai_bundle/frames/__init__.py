"""Decoding and preprocessing, from a file to regions. Imports neither torch nor MONAI."""
