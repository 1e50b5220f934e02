"""The HTTP server: the console, the JSON API, STOW-RS and the probes."""
