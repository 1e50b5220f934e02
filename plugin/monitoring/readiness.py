"""The readiness check."""

from plugin.database.tables import ChainHead
from plugin.storage.installation import Installation


def can_accept_images(installation: Installation) -> bool:
    """Return whether the spool has `keep_free_megabytes` free. Raise if the database is down."""
    with installation.database.begin_read() as session:
        session.get_one(ChainHead, 1)
    return installation.spool.get_free_bytes() >= installation.settings.keep_free_megabytes * 2**20
