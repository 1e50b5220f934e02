"""Builds the DICOM objects that carry a result, without database or network access."""
