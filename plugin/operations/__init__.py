"""Administrative operations that run outside the service."""
