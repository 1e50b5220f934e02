"""The checks of `[adt]` and `[atna]`."""

from sqlalchemy import select

from plugin.audit.syslog_client import send_messages
from plugin.core.interface_settings import AdtConfig, AtnaConfig
from plugin.core.settings import Settings, is_loopback
from plugin.database.queries import IS_NOT_ERASED
from plugin.database.tables import Study
from plugin.monitoring.audit_lag import read_audit_lag
from plugin.monitoring.checks import CheckMessages
from plugin.storage.installation import Installation

_SAMPLED_STUDY_COUNT = 1000


def check_adt_settings(settings: Settings, config: AdtConfig) -> CheckMessages:
    """Yield a message for each setting that exposes the listener, or keeps updates from studies."""
    if config.port and config.port in (settings.listener.port, settings.web.port):
        yield "fix", f"port {config.port} is also that of [listener] or [web]"
    if is_loopback(config.host):
        yield "note", 'only this machine can send; for a sender elsewhere, set host = "0.0.0.0"'
    elif not config.tls:
        yield "note", "patient details cross the network unencrypted; set [adt.tls]"
    if any(network.prefixlen == 0 for network in config.allowed_addresses):
        yield "note", "allowed_addresses lets every address change patient details"
    query = select(Study.patient_study_attributes).where(IS_NOT_ERASED).order_by(Study.id.desc())
    with Installation.open(settings).database.begin_read() as session:
        sample = session.scalars(query.limit(_SAMPLED_STUDY_COUNT)).all()
    issuers = {attributes["IssuerOfPatientID"] for attributes in sample}
    if other_issuers := sorted(issuers - set(config.dicom_issuers)):
        yield "note", f"studies with these issuers are not updated: {other_issuers[:10]}"


def check_atna(settings: Settings, config: AtnaConfig) -> CheckMessages:
    """Connect to the repository without sending a message, and yield the lag."""
    with Installation.open(settings).database.begin_read() as session:
        lag = read_audit_lag(settings, session)
    if lag and (lag.is_overdue or lag.error_message):
        yield "note", f"audit events that wait to be forwarded: {lag.event_count}"
    if not config.tls.certificate:
        yield "note", "ATNA requires a client certificate; set certificate and key in tls"
    send_messages(config, [])
    yield "ok", f"{config.address} accepts Antrum's TLS connection"
