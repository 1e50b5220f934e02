"""Fitting the head, the out-of-distribution filter and the calibration, and fine-tuning."""
