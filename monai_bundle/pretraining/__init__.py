"""Pretraining the backbone on unlabelled frames, by distillation."""
