"""Cron schedules for bulk jobs."""

from typing import Annotated

from fastapi import APIRouter, Request

from captiond_api.dependencies import UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_api.request_body import read_json_body
from captiond_core.bulk import schedules
from captiond_core.errors import ErrorCode
from captiond_core.jobs import queries as job_queries
from captiond_core.schemas.bulk import Schedule, ScheduleList, ScheduleRequest
from captiond_core.schemas.jobs import Job

router = APIRouter(
    prefix="/v1/schedules", tags=["schedules"], responses=describe_errors(ErrorCode.NOT_FOUND)
)


@router.post(
    "",
    status_code=201,
    responses=describe_errors(
        ErrorCode.MALFORMED_REQUEST,
        ErrorCode.FORBIDDEN,
        ErrorCode.REQUEST_TOO_LARGE,
        ErrorCode.INVALID_REQUEST,
        ErrorCode.UNSUPPORTED_OPTION,
        ErrorCode.SOURCE_UNAVAILABLE,
    ),
)
def create_schedule(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[ScheduleRequest, read_json_body(ScheduleRequest)],
) -> Schedule:
    return schedules.create_schedule(backends, caller, body, base_url=str(request.base_url))


@router.get("")
def list_schedules(backends: UseBackends, caller: UseCaller) -> ScheduleList:
    with backends.begin_read() as tx:
        return ScheduleList(schedules=schedules.list_schedules(tx, caller))


@router.get("/{schedule_id}")
def get_schedule(backends: UseBackends, caller: UseCaller, schedule_id: str) -> Schedule:
    with backends.begin_read() as tx:
        return schedules.get_schedule(tx, caller, schedule_id)


@router.post("/{schedule_id}/pause")
def pause_schedule(backends: UseBackends, caller: UseCaller, schedule_id: str) -> Schedule:
    """Pause the schedule. A job that is already running continues."""
    with backends.begin_write() as tx:
        return schedules.set_schedule_paused(tx, caller, schedule_id, paused=True)


@router.post("/{schedule_id}/resume")
def resume_schedule(backends: UseBackends, caller: UseCaller, schedule_id: str) -> Schedule:
    with backends.begin_write() as tx:
        return schedules.set_schedule_paused(tx, caller, schedule_id, paused=False)


@router.post("/{schedule_id}/run", status_code=202)
def run_schedule(backends: UseBackends, caller: UseCaller, schedule_id: str) -> Job:
    """Start the schedule's job now. If the source has an unfinished job, return that job."""
    job_id = schedules.run_schedule_now(backends, caller, schedule_id)
    with backends.begin_read() as tx:
        return job_queries.get_job(tx, caller, job_id)


@router.delete("/{schedule_id}", status_code=204)
def delete_schedule(backends: UseBackends, caller: UseCaller, schedule_id: str) -> None:
    """Delete the schedule, and keep its jobs and captions."""
    with backends.begin_write() as tx:
        schedules.delete_schedule(tx, caller, schedule_id)
