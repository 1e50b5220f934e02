"""The backlog, its metrics, and how models perform in use."""
