"""Reading labelled images, and extracting their features."""
