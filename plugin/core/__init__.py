"""Settings, errors, logging and value types, which every other layer may use."""
