"""Clients that call a peer by DIMSE or DICOMweb."""
