"""The implementation of the public API, which `antrum` exports and the commands call."""
