"""DICOM studies as an endoscopy unit stores them."""

from collections.abc import Iterable
from datetime import datetime

import simplejpeg
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from monai_bundle.frames.pixels import Pixels


def build_gastroscopy(frames: Iterable[Pixels], patient_id: str) -> list[Dataset]:
    """Return one study of VL Endoscopic images in baseline JPEG, one image for each frame."""
    study_uid = uid.generate_uid(None)
    series_uid = uid.generate_uid(None)
    now = datetime.now()
    images = []
    for instance_number, frame in enumerate(frames, 1):
        image = Dataset()
        image.preamble = bytes(128)
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        image.SOPClassUID = uid.VLEndoscopicImageStorage
        image.SOPInstanceUID = uid.generate_uid(None)
        image.StudyInstanceUID = study_uid
        image.SeriesInstanceUID = series_uid
        image.PatientID = patient_id
        image.PatientName = f"{patient_id}^"
        image.StudyDate = f"{now:%Y%m%d}"
        image.StudyTime = f"{now:%H%M%S}"
        image.StudyDescription = "Gastroscopy"
        image.Modality = "ES"
        image.SeriesNumber = 1
        image.InstanceNumber = instance_number
        image.Rows = frame.shape[0]
        image.Columns = frame.shape[1]
        image.SamplesPerPixel = 3
        image.PhotometricInterpretation = "YBR_FULL_422"
        image.PlanarConfiguration = 0
        image.BitsAllocated = 8
        image.BitsStored = 8
        image.HighBit = 7
        image.PixelRepresentation = 0
        image.LossyImageCompression = "01"
        image.add_new(
            "PixelData", "OB", encapsulate([simplejpeg.encode_jpeg(frame, 95, "RGB", "422")])
        )
        image["PixelData"].is_undefined_length = True
        images.append(image)
    return images
