"""`antrum demo`: training, scoring and reporting, end to end on one machine."""
