"""Helpers for tests that review studies."""

from plugin.learning.training_set import list_labelled_images


def list_training_images(harness):
    """Return the training set that the reviews define."""
    with harness.database.begin_read() as session:
        return list_labelled_images(harness.installation, session, "atrophic")


def list_training_labels(harness):
    """Return the label of each image in the training set."""
    return [image.label for image in list_training_images(harness)]


def deliver_studies(harness, pacs, *studies):
    """Send each list of images, and wait until all their results are delivered."""
    previous_states = [summary.state for summary in harness.get_studies()]
    for images in studies:
        pacs.send_images(images, harness.port)
    harness.wait_for_states(*previous_states, *["delivered"] * len(studies))
