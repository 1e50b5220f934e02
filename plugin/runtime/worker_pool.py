"""Worker processes, so that decoding and scoring can neither slow nor crash the listener."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import forkserver, util
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from typing import Any

from monai_bundle.inference.manifest import Bundle
from plugin.core.logging import silence_libraries
from plugin.core.settings import ScoringConfig
from plugin.core.spool_file import SpoolFile
from plugin.runtime import jobs

_DEFAULT_MAX_WORKERS = 4


class WorkerPool(Executor):
    """An executor whose worker processes each have their own pipe, and are replaced if they die.

    ProcessPoolExecutor cannot replace it, as of Python 3.14. Its workers share one result pipe, so
    it hangs if one dies while sending a result. Any other death breaks the pool for every job.
    """

    def __init__(self, settings: ScoringConfig) -> None:
        self.worker_count = settings.workers or min(
            os.process_cpu_count() or 1, _DEFAULT_MAX_WORKERS
        )
        self._timeout = settings.timeout_seconds
        # Set here, because training may start the fork server before any job does.
        multiprocessing.set_forkserver_preload(["plugin.runtime.preload"])
        self._thread_pool = ThreadPoolExecutor(self.worker_count, "jobs")
        self._workers = [_Worker() for _ in range(self.worker_count)]
        self._idle_workers = deque(self._workers)

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Return the call's future, which raises BrokenExecutor if the worker dies or times out."""
        job = partial(run_with_timeout, self._timeout, function, *args, **kwargs)
        return self._thread_pool.submit(self._run_on_idle_worker, job)

    def load_model(self, bundle: Bundle) -> None:
        """Load `bundle` in the workers, and wait for them. Raises BundleError if that fails."""
        for future in [self.submit(jobs.load_model, bundle) for _ in range(self.worker_count)]:
            future.result()

    def submit_scoring(self, bundle: Bundle, file: SpoolFile) -> Future[jobs.ScoredFile]:
        """Return the future result of `jobs.score_file`."""
        return self.submit(jobs.score_file, bundle, file)

    def is_crash(self, error: BaseException) -> bool:
        """Return whether a job's `error` counts as a crash of the image that it processed."""
        return isinstance(error, BrokenExecutor | jobs.ScoringError)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Cancel pending jobs and kill the workers, which is safe as jobs have no side effects."""
        self._thread_pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def _run_on_idle_worker(self, job: Callable[[], Any]) -> Any:
        worker = self._idle_workers.popleft()
        try:
            return worker.run_job(job)
        finally:
            self._idle_workers.append(worker)


class _Worker:
    """One worker process, started on demand."""

    _pipe: Connection

    def __init__(self) -> None:
        self._process: BaseProcess | None = None
        self._stopped = False

    def run_job(self, job: Callable[[], Any]) -> Any:
        if not (self._process and self._process.is_alive()):
            self._start()
        try:
            self._pipe.send(job)
            result, error = self._pipe.recv()
        except (EOFError, OSError) as pipe_error:
            self._kill()
            raise BrokenExecutor("its worker process died") from pipe_error
        if error:
            raise error
        return result

    def stop(self) -> None:
        self._stopped = True
        self._kill()

    def _start(self) -> None:
        context = get_forkserver_context()
        self._pipe, child_pipe = context.Pipe()
        with child_pipe:  # closed in this process, so that the worker's death causes EOF
            process = context.Process(target=_run_worker_loop, args=[child_pipe], daemon=True)
            process.start()
        self._process = process
        if self._stopped:  # stop() was called during the start
            self._kill()

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()


def get_forkserver_context() -> ForkServerContext:
    """Return the forkserver context, resetting the fork server if its socket was deleted.

    The next process then starts a new server in a new private directory. multiprocessing caches
    both paths and has no public API to reset them, so this uses its private attributes.
    """
    server: Any = vars(forkserver)["_forkserver"]
    config = vars(multiprocessing.current_process())["_config"]
    with server._lock:
        paths = config.get("tempdir"), server._forkserver_address
        if any(path and not os.path.exists(path) for path in paths):
            if server._forkserver_pid:
                # The old server exits after its last child, so running jobs are not interrupted.
                os.close(server._forkserver_alive_fd)
                reap_server = partial(os.waitpid, server._forkserver_pid, 0)
                threading.Thread(target=reap_server, daemon=True).start()
            server._forkserver_pid = server._forkserver_address = server._forkserver_alive_fd = None
            for finalizer in list(vars(util)["_finalizer_registry"].values()):
                if finalizer._callback is vars(util)["_remove_temp_dir"]:
                    with suppress(OSError):  # at exit, this would print a traceback
                        finalizer()
            config["tempdir"] = None
            try:
                os.makedirs(tempfile.gettempdir(), 0o700, exist_ok=True)
            except OSError:
                tempfile.tempdir = None  # tempfile then selects another directory
    return multiprocessing.get_context("forkserver")


def _run_worker_loop(pipe: Connection) -> None:
    initialise_worker()
    with suppress(EOFError, OSError):  # the service has exited
        while True:
            pipe.send(_call_job(pipe.recv()))


def _call_job(job: Callable[[], object]) -> tuple[object, Exception | None]:
    """Return (result, None), or (None, exception) if `job` raises."""
    try:
        return job(), None
    except Exception as error:
        return None, error


def initialise_worker() -> None:
    """Make this process single-threaded and low in priority, and make it exit with its parent."""
    import cv2
    from threadpoolctl import threadpool_limits

    silence_libraries()
    cv2.setNumThreads(1)
    threadpool_limits(1)
    os.nice(10)  # the listener's responses take priority
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_with_timeout[T](
    timeout_seconds: float, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Return the result of `function`, or terminate this process after `timeout_seconds`.

    A decoder that hangs in C ignores signals and exceptions, but not faulthandler's watchdog.
    """
    faulthandler.dump_traceback_later(timeout_seconds, exit=True)
    try:
        return function(*args, **kwargs)
    finally:
        faulthandler.cancel_dump_traceback_later()
