"""Reading bundles, and scoring preprocessed frames with them."""
