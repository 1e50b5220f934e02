"""Cross-validation, metrics and the validation criteria."""
