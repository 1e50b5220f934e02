"""The stages from a received image to a queued result, and the rules of patient identity."""
