"""The SOP classes and transfer syntaxes that Antrum receives."""

from pydicom import uid

STILL_CLASSES = (
    uid.VLEndoscopicImageStorage,
    uid.VLPhotographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
VIDEO_CLASSES = (uid.VideoEndoscopicImageStorage, uid.VideoPhotographicImageStorage)
IMAGE_CLASSES = STILL_CLASSES + VIDEO_CLASSES

DOCUMENT_CLASSES = (
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
    uid.KeyObjectSelectionDocumentStorage,
    uid.EncapsulatedPDFStorage,
)
"""Accepted for IOCM notes, and so that a PACS that forwards Antrum's results gets no failure."""

UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)

STILL_SYNTAXES = (
    *UNCOMPRESSED_SYNTAXES,
    uid.JPEGBaseline8Bit,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
    uid.UID("1.2.840.10008.1.2.4.110"),  # JPEG XL Lossless
    uid.JPEGExtended12Bit,
    uid.UID("1.2.840.10008.1.2.4.55"),  # progressive JPEG, retired
    uid.UID("1.2.840.10008.1.2.4.53"),  # the same, with spectral selection only
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.UID("1.2.840.10008.1.2.4.111"),  # JPEG XL JPEG Recompression
    uid.UID("1.2.840.10008.1.2.4.112"),  # JPEG XL
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
)
VIDEO_SYNTAXES = (
    uid.MPEG2MPML,
    uid.MPEG2MPMLF,
    uid.MPEG2MPHL,
    uid.MPEG2MPHLF,
    uid.MPEG4HP41,
    uid.MPEG4HP41F,
    uid.MPEG4HP41BD,
    uid.MPEG4HP41BDF,
    uid.MPEG4HP422D,
    uid.MPEG4HP422DF,
    uid.MPEG4HP423D,
    uid.MPEG4HP423DF,
    uid.MPEG4HP42STEREO,
    uid.MPEG4HP42STEREOF,
    uid.HEVCMP51,
    uid.HEVCM10P51,
)

SYNTAXES_BY_CLASS: dict[uid.UID, tuple[uid.UID, ...]] = {
    **dict.fromkeys(STILL_CLASSES, STILL_SYNTAXES),
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage: STILL_SYNTAXES + VIDEO_SYNTAXES,
    **dict.fromkeys(VIDEO_CLASSES, VIDEO_SYNTAXES + STILL_SYNTAXES),
    **dict.fromkeys(DOCUMENT_CLASSES, UNCOMPRESSED_SYNTAXES),
}
"""The accepted transfer syntaxes of each SOP class. Order matters only to C-GET's contexts."""
