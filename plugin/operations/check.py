"""`antrum check`: test everything that the service depends on, and report what to fix."""

import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from plugin import registry
from plugin.auth.oidc import open_oidc_client
from plugin.core.addresses import get_address_family
from plugin.core.interface_settings import AdtConfig
from plugin.core.settings import Settings
from plugin.monitoring.backlog import read_backlog
from plugin.monitoring.checks import (
    CheckMessages,
    Level,
    catch_check_errors,
    check_destination,
    check_listener_settings,
    check_web_settings,
)
from plugin.operations.interface_checks import check_adt_settings, check_atna
from plugin.runtime import jobs
from plugin.runtime.dask_cluster import DaskCluster
from plugin.runtime.worker_pool import WorkerPool
from plugin.service import open_configured_bundle
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class CheckResult:
    """One line of `antrum check`. The level `fix` means that the check failed."""

    level: Level
    component: str
    message: str


def run_checks(settings: Settings) -> Iterator[CheckResult]:
    """Yield the results for every component. An error in one check does not stop the others."""
    checks: dict[str, Callable[[], CheckMessages]] = {
        "listener": partial(_check_listener, settings),
        "web": partial(_check_web, settings),
        "storage": partial(_check_storage, settings),
        **{
            f"destination {destination.key}": partial(check_destination, settings, destination)
            for destination in settings.destinations
        },
        **({"adt": partial(_check_adt, settings, settings.adt)} if settings.adt else {}),
        **({"atna": partial(check_atna, settings, settings.atna)} if settings.atna else {}),
        **({"cluster": partial(_check_cluster, settings)} if settings.scoring.cluster else {}),
        "model": partial(_check_model, settings),
    }
    for component, run_check in checks.items():
        for level, message in catch_check_errors(run_check()):
            yield CheckResult(level, component, message)


def _check_listener(settings: Settings) -> CheckMessages:
    listener = settings.listener
    yield _check_port(listener.host, listener.port)
    yield from check_listener_settings(settings)


def _check_web(settings: Settings) -> CheckMessages:
    yield _check_port(settings.web.host, settings.web.port)
    yield from check_web_settings(settings)
    if settings.web.oidc:
        with open_oidc_client(settings.web.oidc) as client:
            key_count = len(client.fetch_keys().keys)
        yield "ok", f"the single sign-on provider answers, with {key_count} keys; try a login too"


def _check_adt(settings: Settings, config: AdtConfig) -> CheckMessages:
    yield _check_port(config.host, config.port)
    yield from check_adt_settings(settings, config)


def _check_storage(settings: Settings) -> CheckMessages:
    installation = Installation.open(settings)
    entry = installation.spool.write_file(
        [b"check"], min_free_bytes=settings.keep_free_megabytes * 2**20
    )
    installation.spool.remove_file(entry.name)
    with installation.database.begin_write() as session:
        backlog = read_backlog(installation, session)
    free_gigabytes = backlog.free_bytes / 1e9
    yield "ok", f"the database and the spool can be written; {free_gigabytes:.1f} GB free"
    if backlog.hold_count:
        yield "note", f"open holds: {backlog.hold_count}; see `antrum holds list`"
    if backlog.task_count:
        yield "note", f"open tasks: {backlog.task_count}; see `antrum tasks list`"
    destination_keys = {destination.key for destination in settings.destinations}
    for outbox in backlog.outboxes:
        if (name := outbox.destination) not in destination_keys:
            problem = f"{outbox.object_count} results wait for {name}, which is gone"
            yield ("fix", f'{problem}; give one name = "{name}", or move them on the status page')


def _check_cluster(settings: Settings) -> CheckMessages:
    with (
        WorkerPool(settings.scoring) as local_pool,
        closing(DaskCluster(settings.scoring, local_pool)) as cluster,
    ):
        thread_count = cluster.worker_count
    yield (
        ("ok", f"{thread_count} threads")
        if thread_count
        else ("fix", "the scheduler has no workers")
    )


def _check_model(settings: Settings) -> CheckMessages:
    installation = Installation.open(settings)
    configured_bundle = open_configured_bundle(settings)
    with installation.database.begin_read() as session:
        bundle = registry.select_startup_bundle(installation, session, configured_bundle)
    if bundle is None:
        yield "note", "no model is active, so images are collected and nothing is reported"
        return
    if configured_bundle and configured_bundle.hash != bundle.hash:
        yield "note", "`antrum model` has replaced the bundle that the settings name"
    jobs.load_model(bundle)
    yield "ok", f"{bundle.hash[:12]} finds: {bundle.manifest.finding.name}"
    if not bundle.manifest.validated:
        failures = "; ".join(bundle.manifest.validation_failures)
        yield "note", f'results will say "research only": {failures}'
    if not settings.destinations:
        yield "note", "there is no destination, so results are recorded but not sent"


def _check_port(host: str, port: int) -> tuple[Level, str]:
    try:
        socket.create_server((host, port), family=get_address_family(host)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return (
                "note",
                f"{host}:{port} is in use; unless that is Antrum itself, choose another port",
            )
        return "fix", f"cannot listen on {host}:{port}: {error.strerror}"
    return "ok", f"{host}:{port} is free"
