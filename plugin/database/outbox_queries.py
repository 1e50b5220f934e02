"""The queries on the outbox that delivery and monitoring share."""

from sqlalchemy import exists, or_, select
from sqlalchemy.orm import aliased

from plugin.database.tables import Delivery, Report, ResultObject, Study

_same_uid = aliased(Study)

DELIVERIES_WITH_STUDY = (
    select(Delivery).join(Delivery.object).join(ResultObject.report).join(Report.study)
)

IS_HELD = or_(
    Study.held,
    # A notice may carry the identity of another study with this UID.
    Delivery.task_id.is_not(None) & exists().where(_same_uid.uid == Study.uid, _same_uid.held),
)
"""Whether a hold blocks a row of DELIVERIES_WITH_STUDY."""
