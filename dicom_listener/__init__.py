"""DICOM networking: the server, the clients and header parsing. Imports no model or database."""
