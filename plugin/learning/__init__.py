"""Training sets from reviews, and training, comparing and activating candidate models."""
