"""Receiving HL7 v2 ADT messages over MLLP."""
