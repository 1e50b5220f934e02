"""The ORM classes of all tables."""

from plugin.database.tables.access import LoginAttempt, Role, Token, TokenScope, User, UserSession
from plugin.database.tables.audit_log import AuditCursor, AuditEvent, ChainHead, EventIdentifiers
from plugin.database.tables.base import Base, get_utc_now
from plugin.database.tables.patient_updates import (
    PatientUpdate,
    get_applied_updates,
    get_patient_updates,
    list_identities,
)
from plugin.database.tables.results import (
    ArchivedStudy,
    Delivery,
    DeliveryState,
    KnownDestination,
    Report,
    ResultObject,
    SupersededCommitment,
    Task,
    TaskType,
    get_deliveries,
)
from plugin.database.tables.reviews import Label, Lease, Patient, Review
from plugin.database.tables.services import Activation, Heartbeat, StoredModel
from plugin.database.tables.skips import StudySkip
from plugin.database.tables.studies import (
    CURRENT_STATES,
    Assessment,
    Conclusion,
    IdentityConflict,
    Image,
    ImageState,
    RejectedInstance,
    RetrievalRequest,
    RoutingDecision,
    SearchTerm,
    Study,
    StudyState,
    StudyStatus,
    WithdrawalCause,
)
