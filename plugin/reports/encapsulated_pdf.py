"""The PDF as a DICOM object (PS3.3 A.45.1)."""

import highdicom as hd
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian

from plugin.core.result_types import ResultType
from plugin.reports import document
from plugin.reports.evidence import build_evidence
from plugin.reports.pdf import build_pdf
from plugin.reports.report_data import ReportData
from plugin.reports.text_report import TITLE


def build_encapsulated_pdf(report_data: ReportData) -> Dataset:
    """Return an Encapsulated PDF in the study of `report_data`."""
    references = [source.reference for source in report_data.sources]
    evidence = build_evidence(
        report_data.study_uid, report_data.patient_study_attributes, references
    )
    arguments = document.get_series_arguments(report_data, ResultType.PDF)
    equipment = arguments.pop("contributing_equipment")
    dataset = hd.SOPClass(
        study_instance_uid=report_data.study_uid,
        sop_class_uid=ResultType.PDF.sop_class_uid,
        modality="DOC",
        transfer_syntax_uid=ExplicitVRLittleEndian,
        specific_character_set=evidence[0].SpecificCharacterSet,
        **arguments,
    )
    dataset.copy_patient_and_study_information(evidence[0])
    dataset.ContributingEquipmentSequence = equipment
    dataset.ConversionType = "WSD"
    dataset.AcquisitionDateTime = None
    dataset.BurnedInAnnotation = "YES"
    dataset.SourceInstanceSequence = [_build_source_item(each) for each in evidence]
    dataset.DocumentTitle = "Gastroscopy analysis"
    dataset.ConceptNameCodeSequence = [hd.sr.CodedConcept.from_code(TITLE)]
    dataset.VerificationFlag = "VERIFIED" if report_data.signature else "UNVERIFIED"
    dataset.MIMETypeOfEncapsulatedDocument = "application/pdf"
    content = build_pdf(report_data)
    dataset.EncapsulatedDocument = content  # pydicom pads it to an even length
    dataset.EncapsulatedDocumentLength = len(content)
    result: Dataset = dataset
    return result


def _build_source_item(image: Dataset) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = image.SOPClassUID
    item.ReferencedSOPInstanceUID = image.SOPInstanceUID
    return item
