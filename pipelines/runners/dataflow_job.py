"""Submits a job to Dataflow, and follows it until it has ended.

Beam's own waiting gives up at the first 429, 401 or 403, while the job runs on and is billed. So this polls by itself.
"""

import logging
import time
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, TestOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException
from apache_beam.runners.runner import PipelineState
from google.api_core.exceptions import Forbidden, GoogleAPIError, Unauthorized
from google.auth.exceptions import GoogleAuthError, RefreshError

from pipelines.dataset import DataError
from pipelines.dataset.errors import JobNotStopped

FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 20.0
# How long the service may refuse our credentials before we give up. Other failures are waited out.
MAX_REFUSED_SECONDS = 120.0
_POLLS_FOR_LAST_ERROR = 5  # a failed job's messages may arrive after its state

_SERVICE_ERRORS = (GoogleAPIError, GoogleAuthError, DataflowRuntimeException, OSError)
_CREDENTIAL_ERRORS = (Unauthorized, Forbidden, RefreshError)
_log = logging.getLogger("usertune.dataflow")


def run_job(pipeline: beam.Pipeline) -> None:
    """Submits the job and waits. Ctrl-C cancels it, since a job left running is billed and never published.

    It returns or raises only once the job has ended, unless it raises JobNotStopped.
    """
    cloud = pipeline.options.view_as(GoogleCloudOptions)
    job = _submit(pipeline, cloud)
    page = f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{job.job_id()}?project={cloud.project}"
    try:
        _log.info("Running on Dataflow: %s\nKeep this command running: it publishes the result.", page)
        state = _wait_for_end(job, page, cancel=False)
    except KeyboardInterrupt:
        _log.info("Cancelling the Dataflow job, and waiting for its workers to stop")
        try:
            _wait_for_end(job, page, cancel=True)
        except KeyboardInterrupt:
            raise _not_stopped_error("Interrupted before the Dataflow job had stopped", page) from None
        raise
    if state != PipelineState.DONE:
        reason = _last_error(pipeline, job.job_id()) if state == PipelineState.FAILED else ""
        raise DataError(f"The Dataflow job ended as {state}{reason}. Its logs are at {page}")


def _submit(pipeline: beam.Pipeline, cloud: GoogleCloudOptions) -> Any:
    try:
        job = pipeline.run()
    except GoogleAPIError as error:
        raise DataError(
            f"Google Cloud refused the job: {str(error).rstrip('.')}. "
            f"Check that project {cloud.project} has the Dataflow API enabled, and that you may use it and the bucket."
        ) from None
    if pipeline.options.view_as(TestOptions).dry_run or cloud.template_location:
        flag = "--template_location" if cloud.template_location else "--dry_run"
        raise DataError(f"The job graph was built, but {flag} kept it from running. Leave that out to run it.")
    return job


def _wait_for_end(job: Any, page: str, cancel: bool) -> str:
    """Returns the job's final state. With `cancel`, it first asks the service to cancel it, until that is accepted."""
    pause = FIRST_POLL_SECONDS
    is_failing = False
    refused_since = None
    while True:
        try:
            state = job.cancel() if cancel else job.state
        except _SERVICE_ERRORS as error:
            problem = " ".join(str(error).split()).rstrip(".")
            if not is_failing:
                _log.warning("Warning: Dataflow does not say how the job is doing (%s). Trying again.", problem)
            is_failing = True
            refused_since = (refused_since or time.monotonic()) if isinstance(error, _CREDENTIAL_ERRORS) else None
            if refused_since and time.monotonic() - refused_since >= MAX_REFUSED_SECONDS:
                raise _not_stopped_error(f"Dataflow keeps refusing your credentials ({problem})", page) from None
        else:
            if PipelineState.is_terminal(state):
                return state
            cancel = is_failing = False
            refused_since = None
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_POLL_SECONDS)


def _not_stopped_error(cause: str, page: str) -> JobNotStopped:
    return JobNotStopped(
        f"{cause}. The job may still be running, and is billed until it ends. Cancel it at {page} and then repeat "
        "this command, which also removes the job's hidden folder from --out."
    )


def _last_error(pipeline: beam.Pipeline, job_id: str) -> str:
    """Returns the last line of the failed job's most telling error, in brackets, or "" if it cannot be had."""
    client = pipeline.runner.dataflow_client  # type: ignore[attr-defined]
    for _ in range(_POLLS_FOR_LAST_ERROR):
        try:
            messages, _ = client.list_messages(job_id, minimum_importance="JOB_MESSAGE_ERROR")
        except _SERVICE_ERRORS:
            messages = []
        if texts := [message.message_text.strip() for message in messages if message.message_text.strip()]:
            # A worker's traceback says more than the service's summary, which comes after it.
            tracebacks = [text for text in texts if "Traceback" in text]
            return f" ({(tracebacks or texts)[-1].splitlines()[-1]})"
        time.sleep(2 * FIRST_POLL_SECONDS)
    return ""
