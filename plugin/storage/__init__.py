"""An installation's files, and the handle that joins them with its database."""
