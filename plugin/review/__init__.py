"""Labels, reviews, signing and the worklist, and the data that the console shows."""
