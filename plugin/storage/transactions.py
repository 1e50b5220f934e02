"""Write transactions whose rows name new spool files."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import select, union
from sqlalchemy.orm import Session

from plugin.database.tables import Image, ResultObject
from plugin.storage.installation import Installation


@contextmanager
def write_with_files(installation: Installation, names: Collection[str]) -> Iterator[Session]:
    """Yield a write transaction. If it fails, the spool files `names` are removed.

    A commit that seems to fail may have succeeded. The files then stay, unless the database can
    confirm that no row names them.
    """
    committing = False
    try:
        with installation.database.begin_write() as session:
            yield session
            session.flush()
            committing = True
    except BaseException:
        with suppress(Exception):
            if committing:
                with installation.database.begin_write() as session:
                    names = find_unreferenced_files(session, names)
            for name in names:
                installation.spool.remove_file(name)
        raise


def find_unreferenced_files(session: Session, names: Collection[str]) -> set[str]:
    """Return those of the spool files `names` that no row needs."""
    images = select(Image.file).where(Image.file.in_(names))
    results = select(ResultObject.file).where(
        ResultObject.file.in_(names), ~ResultObject.file_removed
    )
    return set(names) - set(session.scalars(union(images, results)))
