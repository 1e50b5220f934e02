"""Processes, threads and their coordination."""
