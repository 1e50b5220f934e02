"""Training the shipped classifier of each frame's site and light mode."""
