"""The outbox, and sending or withdrawing its objects."""
