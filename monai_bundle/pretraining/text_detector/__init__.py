"""Training the detector of burned-in text."""
