"""Builders of DICOM images, and readers of DICOM results."""

import copy
import io
import zlib
from functools import cache

import cv2
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.sr.codedict import codes

from dicom_listener.header import get_patient_study_attributes
from monai_bundle.frames.jpeg import JpegStream
from plugin.demo.drawing import draw_frame
from plugin.demo.endoscope import build_gastroscopy
from plugin.reports.rejection_note import build_rejection_note
from plugin.reports.report_data import InstanceReference
from testkit import requirements
from testkit.processes import run_process

ABSENT, INDETERMINATE, NOT_ASSESSABLE = "373572006", "82334004", "NOT-ASSESSABLE"
ATROPHY = "84568007"


@cache
def get_frame_pixels(number=0, positive=True):
    """Return a cached synthetic frame of shape (512, 640, 3). Do not modify it."""
    return draw_frame(5000 + number, positive=positive)


def build_study(count=4, *, positive=True, patient="P1", frames=None, **attributes):
    """Return the images of a new study, from `frames` or from `count` synthetic frames."""
    if frames is None:
        frames = [
            burn_in_patient_checksum(get_frame_pixels(index, positive), patient)
            for index in range(count)
        ]
    return [copy_with(image, **attributes) for image in build_gastroscopy(frames, patient)]


def burn_in_patient_checksum(pixels, patient_id):
    """Return a copy with the ID's checksum in its border, so that no two patients share pixels."""
    if patient_id == "P1":
        return pixels
    text = f"{zlib.crc32(patient_id.encode()):08x}"
    return cv2.putText(pixels.copy(), text, (4, 504), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255,) * 3)


def copy_all_with(images, **attributes):
    return [copy_with(image, **attributes) for image in images]


def assign_new_uids(images, **attributes):
    """Return copies in a new study and series, as Orthanc's modify makes them."""
    uids = {"StudyInstanceUID": uid.generate_uid(), "SeriesInstanceUID": uid.generate_uid()}
    return [
        copy_with(image, SOPInstanceUID=uid.generate_uid(), **uids | attributes) for image in images
    ]


def build_iocm_note(images, code=codes.DCM.RejectedForPatientSafetyReasons, **attributes):
    """Return an IOCM note for `images`, as a PACS sends it."""
    references = [
        InstanceReference(image.SOPClassUID, image.SeriesInstanceUID, image.SOPInstanceUID)
        for image in images
    ]
    study_attributes = get_patient_study_attributes(images[0])
    study_uid = images[0].StudyInstanceUID
    note = build_rejection_note(
        study_uid, study_attributes, references, code, uid.generate_uid(), 1
    )
    return copy_with(pydicom.dcmread(io.BytesIO(note.content)), Manufacturer="PACS", **attributes)


def copy_with(image, **attributes):
    """Return a copy of `image` with `attributes`, unvalidated. None removes an attribute."""
    image = copy.deepcopy(image)
    for keyword, value in attributes.items():
        if value is None:
            image.pop(keyword, None)
        else:
            tag = pydicom.tag.Tag(keyword)
            vr = pydicom.datadict.dictionary_VR(tag).split()[0]
            image[tag] = pydicom.DataElement(tag, vr, value, validation_mode=pydicom.config.IGNORE)
    return image


def build_uncompressed(image, pixels=None):
    """Return an uncompressed copy of the instance, with `pixels` if they are given."""
    image = copy_with(image)
    if pixels is None:
        pixels = JpegStream.from_bytes(get_frame(image.PixelData, 0)).decode()
    del image.PixelData
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.set_pixel_data(np.asarray(pixels), "RGB", 8, generate_instance_uid=False)
    return image


def replace_stream(image, *streams, **attributes):
    """Return a copy of `image` whose encapsulated pixel data is `streams`."""
    image = copy_with(image, **attributes)
    image.PixelData = encapsulate(list(streams), has_bot=False)
    return image


def truncate_stream(image):
    """Return a copy of `image` with only the first half of its JPEG stream."""
    stream = get_frame(image.PixelData, 0)
    return replace_stream(image, stream[: len(stream) // 2])


def encode_video(frames, codec="libx264", container="mp4", *, rate=25, options=None, **attributes):
    """Return the stream of the RGB or av `frames`. `attributes` are set on the codec."""
    import av

    frames = [
        av.VideoFrame.from_ndarray(each, "rgb24") if isinstance(each, np.ndarray) else each
        for each in frames
    ]
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        size = {"width": frames[0].width, "height": frames[0].height}
        stream = output.add_stream(codec, rate, options, bit_rate=8_000_000, **size | attributes)
        for frame in frames:
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def wrap_video(stream, frame_count, shape, syntax=uid.MPEG4HP41):
    """Return a Video Endoscopic instance of `stream`, whose frames have `shape`."""
    image = replace_stream(
        build_study(1)[0],
        stream,
        SOPClassUID=uid.VideoEndoscopicImageStorage,
        NumberOfFrames=frame_count,
        Rows=shape[0],
        Columns=shape[1],
        PhotometricInterpretation="YBR_PARTIAL_420",
    )
    image.file_meta.TransferSyntaxUID = syntax
    return image


def build_video(frames, codec="libx264"):
    """Return a Video Endoscopic instance of the RGB `frames`."""
    container, syntax = {
        "libx264": ("mp4", uid.MPEG4HP41),
        "mpeg2video": ("mpegts", uid.MPEG2MPML),
    }[codec]
    return wrap_video(encode_video(frames, codec, container), len(frames), frames[0].shape, syntax)


def encode_dataset(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def save_dataset(dataset, path):
    path.write_bytes(encode_dataset(dataset))
    return path


def filter_results(results, prefix):
    """Return the results whose series description starts with `prefix`, oldest version first.

    `prefix` is in lower case, such as report, outlines or summary.
    """
    matches = [result for result in results if result.SeriesDescription.lower().startswith(prefix)]
    return sorted(matches, key=lambda result: result.InstanceNumber)


def iter_items(dataset, value_type):
    """Yield the SR content items of `value_type`, depth first."""
    for item in dataset.get("ContentSequence", ()):
        if item.ValueType == value_type:
            yield item
        yield from iter_items(item, value_type)


def get_report_text(report):
    return "\n".join(item.TextValue for item in iter_items(report, "TEXT"))


def get_conclusion_code(report):
    (item,) = [
        item
        for item in iter_items(report, "CODE")
        if item.ConceptNameCodeSequence[0].CodeValue == "121077"
    ]
    return item.ConceptCodeSequence[0].CodeValue


def get_referenced_uids(sequence):
    return {
        instance.ReferencedSOPInstanceUID
        for study in sequence
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    }


def get_evidence_uids(report):
    return get_referenced_uids(report.CurrentRequestedProcedureEvidenceSequence)


def run_dciodvfy(dataset, directory):
    """Validate `dataset` with dciodvfy, and return its error lines."""
    output = run_process(
        requirements.require_tool("dciodvfy"), save_dataset(dataset, directory / "checked.dcm")
    ).stderr.splitlines()
    iod_names = {
        "ComprehensiveSR",
        "Comprehensive3DSR",
        "SCImage",
        "KeyObjectSelectionDocument",
        "EncapsulatedPDF",
    }
    assert iod_names & set(output), output
    return [line for line in output if "Error" in line]
