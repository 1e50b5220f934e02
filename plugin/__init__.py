"""The application that joins the listener and the model."""

__version__ = "0.1.0"
