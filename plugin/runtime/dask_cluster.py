"""Scoring on a Dask cluster. Its workers get the file and the bundle, and need no shared disk."""

import io
import tempfile
import zipfile
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from dicom_listener.config import ClientTlsConfig, disable_strict_x509
from monai_bundle.inference.manifest import METADATA_PATH, Bundle
from plugin.core.errors import ApplicationError
from plugin.core.logging import silence_libraries
from plugin.core.settings import ScoringConfig
from plugin.core.spool_file import SpoolFile
from plugin.runtime import jobs
from plugin.runtime.worker_pool import WorkerPool, run_with_timeout

# Files pass through the scheduler, which a long video would overload, so it is scored locally.
_MAX_FILE_BYTES = 64 * 2**20
_CONNECT_TIMEOUT_SECONDS = 5

_unpacked_bundles: dict[str, tuple[tempfile.TemporaryDirectory[str], Bundle]] = {}


class DaskCluster:
    """Submits scoring jobs to Dask. It connects lazily, and again after losing the scheduler."""

    def __init__(self, settings: ScoringConfig, local_pool: WorkerPool) -> None:
        try:
            import distributed
        except ImportError as error:
            raise ApplicationError('A cluster needs an extra: pip install ".[cluster]"') from error
        self._distributed = distributed
        self._settings = settings
        self._local_pool = local_pool
        self._client: Any = None
        self._archives: dict[str, Any] = {}

    @property
    def worker_count(self) -> int:
        return int(sum(self._get_client().nthreads().values()))

    def load_model(self, bundle: Bundle) -> None:
        """Load `bundle` in the local pool only, because Dask retries a job on several workers."""
        self._local_pool.load_model(bundle)

    def submit_scoring(self, bundle: Bundle, file: SpoolFile) -> Future[jobs.ScoredFile]:
        """Return the future result. An oversized or unreadable `file` is scored locally."""
        try:
            if not file.path.is_file() or file.path.stat().st_size > _MAX_FILE_BYTES:
                return self._local_pool.submit_scoring(bundle, file)
            content = file.path.read_bytes()
        except OSError:  # a local worker reports it as this image's failure
            return self._local_pool.submit_scoring(bundle, file)
        client = self._get_client()
        if bundle.hash not in self._archives or self._archives[bundle.hash].cancelled():
            # As a task, not scattered: the scheduler recomputes it if its worker dies.
            self._archives[bundle.hash] = client.submit(bytes, _pack_bundle(bundle), pure=False)
        future: Future[jobs.ScoredFile] = client.get_executor(pure=False).submit(
            _score_on_worker,
            bundle.hash,
            self._archives[bundle.hash],
            content,
            file.sha256,
            self._settings.timeout_seconds,
        )
        return future

    def is_crash(self, error: BaseException) -> bool:
        """Return whether `error` counts against the image. Cluster errors leave it queued."""
        return isinstance(error, self._distributed.KilledWorker) or self._local_pool.is_crash(error)

    def close(self) -> None:
        """Disconnect from the scheduler."""
        if self._client:
            # A client that is reconnecting raises the connection's error, which may have any type.
            with suppress(Exception):
                self._client.close(timeout=1)

    def _get_client(self) -> Any:
        if self._client is None or self._client.status == "closed":
            tls = self._settings.cluster_tls
            security = tls and _create_security(self._distributed.Security, tls)
            self._archives.clear()
            self._client = self._distributed.Client(
                self._settings.cluster,
                timeout=_CONNECT_TIMEOUT_SECONDS,
                security=security,
                set_as_default=False,
            )
        return self._client


def _create_security(security_class: Any, tls: ClientTlsConfig) -> Any:
    """Return a `distributed.Security` that accepts the same certificates as the other clients."""

    class ClusterSecurity(security_class):  # type: ignore[misc]
        def get_connection_args(self, role: str) -> Any:
            arguments = super().get_connection_args(role)
            disable_strict_x509(arguments["ssl_context"])
            return arguments

    return ClusterSecurity(
        require_encryption=True,
        tls_ca_file=tls.trusted and str(tls.trusted),
        tls_client_cert=tls.certificate and str(tls.certificate),
        tls_client_key=tls.key and str(tls.key),
    )


def _pack_bundle(bundle: Bundle) -> bytes:
    """Return `bundle` as a ZIP archive, without the model card, which shows training frames."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in (METADATA_PATH, *bundle.manifest.files):
            archive.write(bundle.root / name, name)
    return buffer.getvalue()


def _score_on_worker(
    model_hash: str, archive: bytes, content: bytes, sha256: str, timeout_seconds: float
) -> jobs.ScoredFile:
    if model_hash not in _unpacked_bundles:
        silence_libraries()
        directory = tempfile.TemporaryDirectory(prefix="antrum-")
        zipfile.ZipFile(io.BytesIO(archive)).extractall(directory.name)
        _unpacked_bundles.setdefault(model_hash, (directory, Bundle.open(Path(directory.name))))
    bundle = _unpacked_bundles[model_hash][1]
    jobs.load_model(bundle)
    # The file is unlinked, so that a killed worker leaves no patient's image on disk.
    with tempfile.TemporaryFile() as temporary_file:
        temporary_file.write(content)
        temporary_file.flush()
        file = SpoolFile(Path(f"/proc/self/fd/{temporary_file.fileno()}"), sha256)
        return run_with_timeout(timeout_seconds, jobs.score_file, bundle, file)
