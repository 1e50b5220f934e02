"""Constants that preprocessing, inference and training share."""

REGION_COUNT = 20
"""The number of regions in a frame."""

REGION_SIZE = 128
"""The side of a region, in pixels of the resized field of view."""

DEFAULT_INPUT_SIZE = 96
"""The side of the backbone's input in the default profile, in pixels."""

PAPER_INPUT_SIZE = 224
"""The side of the backbone's input in the paper profile, in pixels."""

THUMBNAIL_SIZE = 160
"""The side of the frame classifier's input, in pixels."""

FRAME_ENCODER_INPUT_SIZE = 256
"""The side of the frame encoder's input, in pixels."""

FRAME_FEATURE_COUNT = 960
"""The number of whole-frame features that the frame encoder gives."""

ATROPHY_LABEL = "atrophic"
"""The training label of atrophic gastritis."""

MANUFACTURER = "Antrum"
"""The DICOM Manufacturer of Antrum's results, which are never scored."""
