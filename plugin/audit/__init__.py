"""Reading the audit log, and recording access to studies."""
