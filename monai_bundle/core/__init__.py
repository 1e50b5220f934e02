"""Result types, errors, constants and utilities. Imports neither torch, MONAI nor OpenCV."""
