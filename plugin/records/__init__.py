"""HL7 v2 and FHIR: encoding a result for the patient record, and sending it."""
