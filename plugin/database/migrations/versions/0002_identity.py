"""Patient identity, withdrawal tasks, fingerprints, reviews by reviewer, sites and sampling."""

import secrets
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

from plugin.core.spellings import build_search_terms

revision = "0002"
down_revision = "0001"

_BATCH_SIZE = 1000
_LATEST_REVIEWS = """
    SELECT max(reviews.id) FROM reviews JOIN studies ON studies.id = reviews.study_id
    JOIN reviews latest ON latest.id = studies.review_id AND latest.finding = reviews.finding
    GROUP BY reviews.study_id, reviews.reviewer
"""
_UPDATES = (
    # Multiplicative hashing by 2**31 divided by the golden ratio.
    "UPDATE images SET shuffle_key = CAST(id AS BIGINT) * 1327217885 % 2147483648",
    "UPDATE images SET identifying = false WHERE file IS NULL",
    """UPDATE images SET original_id = (
        SELECT min(original.id) FROM images original
        WHERE original.uid = images.uid AND original.study_id = images.study_id
            AND original.state NOT IN ('duplicate', 'comparing')
        GROUP BY original.uid HAVING count(*) = 1
    ) WHERE state = 'duplicate' """,
    "UPDATE holds SET last_image_id = (SELECT max(id) FROM images) WHERE kept IS NOT NULL",
    "UPDATE studies SET content_revision = 1 WHERE reopened",
    "UPDATE studies SET withdrawal_cause = 'wrong patient' WHERE state = 'withdrawn'",
    """UPDATE studies SET signature_outdated = true WHERE signed AND (reopened OR review_id
        NOT IN (SELECT review_id FROM reports WHERE study_id = studies.id AND review_id > 0))""",
    f"""UPDATE studies SET disputed = true WHERE (signature_outdated OR NOT signed) AND id IN (
        SELECT study_id FROM reviews WHERE id IN ({_LATEST_REVIEWS}) GROUP BY study_id
        HAVING count(DISTINCT outcome) > 1 OR count(DISTINCT histology) > 1
    )""",
    # The priorities of plugin/database/status.py. Revision 0001 gave a reopened study 4.
    "UPDATE studies SET urgency = 6 WHERE urgency = 4",
    """UPDATE studies SET urgency = coalesce((
        SELECT CASE conclusions.outcome
            WHEN 'indeterminate' THEN 4.5 - abs(probability - 0.5)
            WHEN 'positive' THEN 3 + probability / 2
            ELSE 2.5 - abs(probability - 0.5)
        END FROM conclusions WHERE conclusions.id = studies.conclusion_id
    ), 1) WHERE urgency BETWEEN 1 AND 3""",
    "UPDATE studies SET urgency = 5 WHERE disputed AND status = 'reviewed'",
    """UPDATE studies SET status = 'reopened', urgency = 6
        WHERE signature_outdated AND status = 'reviewed' """,
    """UPDATE reports SET obsolete = true
        WHERE study_id IN (SELECT id FROM studies WHERE state IN ('withdrawn', 'skipped'))""",
)


def upgrade() -> None:
    _add_columns()
    _create_tables()
    for statement in _UPDATES:
        op.execute(statement)
    _create_queue_indexes()
    _create_refusals_index()
    _requeue_dropped_corrections()
    _flag_unreadable_frames()
    _assign_pseudonyms()
    _open_withdrawal_tasks()
    _add_search_terms()


def _add_columns() -> None:
    """Without rebuilding a table, which SQLite cannot do while foreign keys are enforced."""

    def add(
        table: str, name: str, column_type: Any, default: Any = None, *, index: bool = False
    ) -> None:
        column = sa.Column(name, column_type, nullable=default is None, server_default=default)
        op.add_column(table, column)
        if index:
            op.create_index(f"ix_{table}_{name}", table, [name])

    add("studies", "content_revision", sa.Integer(), "0")
    add("studies", "signature_outdated", sa.Boolean(), sa.false())
    add("studies", "disputed", sa.Boolean(), sa.false())
    add("studies", "withdrawal_cause", sa.String(32))
    add("studies", "successor_id", sa.Integer(), index=True)
    add("studies", "endoscopists", sa.Text(), "", index=True)
    add("images", "endoscopists", sa.JSON(), "[]")
    add("images", "retry_count", sa.Integer(), "0")
    add("images", "retry_at", sa.DateTime())
    add("images", "original_id", sa.Integer())
    add("images", "identifying", sa.Boolean())
    add("images", "pixel_digest", sa.Text(), index=True)
    add("images", "frame_digests", sa.JSON(), "{}")
    op.create_index("ix_images_identifying_state_id", "images", ["identifying", "state", "id"])
    add("images", "classifications", sa.JSON(), "{}")
    add("images", "site", sa.String(32))
    add("images", "shuffle_key", sa.Integer(), "0")
    add("assessments", "scope", sa.JSON())
    add("conclusions", "out_of_scope", sa.Integer(), "0")
    add("conclusions", "sites", sa.JSON(), "{}")
    add("conclusions", "antrum_missing", sa.Boolean(), sa.false())
    add("patients", "pseudonym", sa.Text(), "")
    add("labels", "site", sa.String(32))
    add("users", "external_id", sa.Text(), index=True)
    add("logins", "authenticated_at", sa.DateTime())
    add("logins", "active_at", sa.DateTime())
    add("holds", "decision", sa.Text())
    add("holds", "decided_by", sa.Text())
    add("holds", "last_image_id", sa.Integer())
    add("holds", "update_id", sa.Integer())
    add("holds", "swap_count", sa.Integer(), "0")
    add("holds", "listed_swap_count", sa.Integer())
    add("fetches", "study_uid", sa.Text(), "", index=True)
    add("reviews", "content_revision", sa.Integer(), "0")
    for name in ("olga_stage", "olgim_stage"):
        add("reviews", name, sa.Text(), "")
    for name in ("metaplasia", "h_pylori"):
        add("reviews", name, sa.String(32))
    add("deliveries", "attempted_at", sa.DateTime())
    add("reports", "obsolete", sa.Boolean(), sa.false())
    add("reports", "missing_kinds", sa.JSON(), "[]")
    add("result_objects", "file_removed", sa.Boolean(), sa.false())
    add("deliveries", "maybe_stored", sa.Boolean(), sa.false())
    add("deliveries", "withdrawn", sa.Boolean(), sa.false())
    add("deliveries", "task_id", sa.Integer(), index=True)
    add("deliveries", "envelope", sa.JSON())


def _create_tables() -> None:
    def create(table: str, *items: Any) -> None:
        primary_key = sa.PrimaryKeyConstraint("id", name=f"pk_{table}")
        op.create_table(table, sa.Column("id", sa.Integer(), nullable=False), *items, primary_key)

    create(
        "event_identifiers",
        sa.Column("salt", sa.Text(), nullable=False),
        sa.Column("details", sa.Text(), nullable=False),
    )
    create(
        "audit_cursor",
        sa.Column("event_id", sa.Integer(), nullable=False),
        sa.Column("error_message", sa.Text(), nullable=False),
    )
    create(
        "patient_updates",
        sa.Column("study_id", sa.Integer(), nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("message_digest", sa.Text(), nullable=False),
        sa.Column("event_at", sa.DateTime(), nullable=False),
        sa.Column("received_at", sa.DateTime(), nullable=False),
        sa.Column("previous", sa.JSON(), nullable=False),
        sa.Column("corrected", sa.JSON(), nullable=False),
        sa.Column("last_image_id", sa.Integer()),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_patient_updates_study_id"),
    )
    for name in ("study_id", "patient_id"):
        op.create_index(f"ix_patient_updates_{name}", "patient_updates", [name])
    create(
        "rejected_instances",
        sa.Column("instance_uid", sa.Text(), nullable=False),
        sa.Column("subject", sa.JSON(), nullable=False),
    )
    op.create_index("ix_rejected_instances_instance_uid", "rejected_instances", ["instance_uid"])
    create(
        "destinations",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("endpoint", sa.Text(), nullable=False),
        sa.Column("retry_count", sa.Integer(), nullable=False),
        sa.UniqueConstraint("key", name="uq_destinations_key"),
    )
    create(
        "archived_studies",
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("study_id", sa.Integer(), nullable=False),
        sa.Column("subject", sa.JSON(), nullable=False),
        sa.Column("needs_check", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_archived_studies_study_id"),
        sa.UniqueConstraint(
            "study_id", "destination", name="uq_archived_studies_study_id_destination"
        ),
    )
    op.create_index("ix_archived_studies_needs_check", "archived_studies", ["needs_check"])
    create(
        "tasks",
        sa.Column("task_type", sa.String(32), nullable=False),
        sa.Column("study_id", sa.Integer(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("due_at", sa.DateTime()),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("error_message", sa.Text(), nullable=False),
        sa.Column("manual", sa.Boolean(), nullable=False),
        sa.Column("closed_at", sa.DateTime()),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_tasks_study_id"),
    )
    op.create_index("ix_tasks_study_id", "tasks", ["study_id"])
    op.create_index("ix_tasks_closed_at", "tasks", ["closed_at"])
    create(
        "leases",
        sa.Column("image_id", sa.Integer(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("skipped", sa.Boolean(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
    )
    op.create_index("ix_leases_image_id", "leases", ["image_id"])
    create(
        "study_skips",
        sa.Column("user_id", sa.Integer(), nullable=False),
        sa.Column("study_id", sa.Integer(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_study_skips_user_id"),
        sa.ForeignKeyConstraint(["study_id"], ["studies.id"], name="fk_study_skips_study_id"),
        sa.UniqueConstraint("user_id", "study_id", name="uq_study_skips_user_id_study_id"),
    )
    create(
        "superseded_commitments",
        sa.Column("delivery_id", sa.Integer(), nullable=False),
        sa.Column("transaction_uid", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["delivery_id"], ["deliveries.id"], name="fk_superseded_commitments_delivery_id"
        ),
    )
    for column in ("delivery_id", "transaction_uid"):
        op.create_index(f"ix_superseded_commitments_{column}", "superseded_commitments", [column])


def _create_refusals_index() -> None:
    condition = sa.text("kind IN ('caller_refused', 'contexts_refused', 'object_refused')")
    op.create_index(
        "ix_events_refusals",
        "events",
        ["id"],
        sqlite_where=condition,
        postgresql_where=condition,
    )


def _create_queue_indexes() -> None:
    op.drop_index("ix_images_labelled_doubt", "images")
    condition = sa.text("file IS NOT NULL AND state IN ('waiting', 'scored')")
    for columns in (["doubt"], ["shuffle_key"], ["site", "shuffle_key"]):
        op.create_index(
            f"ix_images_queue_{'_'.join(columns)}",
            "images",
            ["labelled", *columns],
            sqlite_where=condition,
            postgresql_where=condition,
        )


def _requeue_dropped_corrections() -> None:
    """Revision 0001 ignored the patient details of a resend. Such resends are compared again."""
    names = ("id", "original_id", "state", "file")
    images = sa.table(
        "images", *(sa.column(name) for name in names), sa.column("subject", sa.JSON())
    )
    original, connection = images.alias("original"), op.get_bind()
    query = (
        sa.select(images.c.id, images.c.subject, original.c.subject)
        .join_from(images, original, original.c.id == images.c.original_id)
        .where(images.c.file.is_not(None), original.c.state != "discarded")
    )
    keywords = ("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber")
    for image_id, resent, first in connection.execute(query).all():
        if any(resent[keyword] != first[keyword] for keyword in keywords):
            update = sa.update(images).where(images.c.id == image_id)
            connection.execute(update.values(state="comparing", original_id=None))


def _flag_unreadable_frames() -> None:
    """Revision 0001 marked an unreadable file only by this prefix of its reason."""
    prefix = "could not be read: "
    table = sa.table("assessments", sa.column("id"), sa.column("frames", sa.JSON()))
    connection = op.get_bind()
    query = sa.select(table).where(sa.cast(table.c.frames, sa.Text()).contains(prefix))
    for row_id, frames in connection.execute(query).all():
        flagged = [f | {"readable": not (f["reason"] or "").startswith(prefix)} for f in frames]
        connection.execute(sa.update(table).where(table.c.id == row_id).values(frames=flagged))


def _add_search_terms() -> None:
    """Revision 0001 indexed each word in one spelling. Its terms are kept."""
    studies = sa.table("studies", sa.column("id"), sa.column("subject", sa.JSON()))
    terms = sa.table("search_terms", sa.column("study_id"), sa.column("term"))
    connection, last_id = op.get_bind(), 0
    query = sa.select(studies).order_by(studies.c.id).limit(_BATCH_SIZE)
    while batch := connection.execute(query.where(studies.c.id > last_id)).all():
        last_id = batch[-1].id
        existing_query = sa.select(terms).where(terms.c.study_id.between(batch[0].id, last_id))
        existing = {tuple(row) for row in connection.execute(existing_query)}
        new_rows = [
            {"study_id": study_id, "term": term}
            for study_id, attributes in batch
            for term in build_search_terms(attributes)
            if (study_id, term) not in existing
        ]
        if new_rows:
            connection.execute(sa.insert(terms), new_rows)


def _assign_pseudonyms() -> None:
    table = sa.table("patients", sa.column("id"), sa.column("pseudonym"))
    connection = op.get_bind()
    for row_id in connection.scalars(sa.select(table.c.id)).all():
        update = sa.update(table).where(table.c.id == row_id)
        connection.execute(update.values(pseudonym=f"anon-{secrets.token_hex(10)}"))


def _open_withdrawal_tasks() -> None:
    """For the results of withdrawn and skipped studies that a destination has stored."""
    statement = sa.text("""
        INSERT INTO tasks
            (task_type, study_id, destination, created_at, due_at, failures, error_message, manual)
        SELECT 'withdrawal', reports.study_id, deliveries.destination, :now, :now, 0, '', false
        FROM reports JOIN result_objects ON result_objects.report_id = reports.id
        JOIN deliveries ON deliveries.object_id = result_objects.id
        WHERE reports.obsolete AND deliveries.stored_at IS NOT NULL
        GROUP BY reports.study_id, deliveries.destination
    """)
    now = sa.bindparam("now", datetime.now(UTC).replace(tzinfo=None), sa.DateTime())
    op.execute(statement.bindparams(now))
    # A note that has already withdrawn them belongs to the task, which then sends no second one.
    op.execute("""
        UPDATE deliveries SET task_id = (
            SELECT tasks.id FROM tasks JOIN reports ON reports.study_id = tasks.study_id
            JOIN result_objects ON result_objects.report_id = reports.id
            WHERE result_objects.id = deliveries.object_id
                AND tasks.destination = deliveries.destination
        ) WHERE state = 'delivered' AND after_id IS NULL
            AND object_id IN (SELECT id FROM result_objects WHERE kind = 'rejection note')
    """)
