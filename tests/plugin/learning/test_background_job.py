"""The progress and the failures of a job's process."""

import os

import pytest

from plugin.core.errors import ApplicationError
from plugin.learning.background_job import BackgroundJob, JobProgress
from testkit.processes import wait_until


def stop_at_third_item(progress):
    return next(item for item in progress("abcde", "Reading") if item == "c")


def raise_error(progress, error):
    raise error


def exit_process(progress):
    os._exit(1)


def run_job(function, *arguments):
    job = BackgroundJob(function, *arguments)
    wait_until(lambda: not job.is_running, 240)
    return job


def test_job_reports_progress_and_result():
    job = run_job(stop_at_third_item)
    assert (job.get_progress(), job.get_result()) == (JobProgress("Reading", 2, 5), "c")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((raise_error, ApplicationError("Review more.")), "Review more."),
        ((raise_error, KeyError()), "It ended with KeyError."),
        ((exit_process,), "Its process ended unexpectedly."),
    ],
)
def test_job_names_cause_of_failure(arguments, expected):
    assert run_job(*arguments).get_error_message().startswith(expected)
