"""`client.schedules`: bulk jobs that start on a cron schedule."""

import os
from typing import Unpack

from captiond.client.connection import Connection, build_path
from captiond.client.params import BulkJobParams
from captiond_core.schemas.bulk import Schedule, ScheduleList
from captiond_core.schemas.jobs import Job


class Schedules:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(
        self, source: str | os.PathLike[str], *, cron: str, **params: Unpack[BulkJobParams]
    ) -> Schedule:
        body = {"source": os.fspath(source), "cron": cron, **params}
        return self._connection.request_model(Schedule, "POST", "/v1/schedules", json=body)

    def list(self) -> list[Schedule]:
        return self._connection.request_model(ScheduleList, "GET", "/v1/schedules").schedules

    def get(self, schedule_id: str) -> Schedule:
        return self._connection.request_model(Schedule, "GET", build_path("schedules", schedule_id))

    def pause(self, schedule_id: str) -> Schedule:
        path = build_path("schedules", schedule_id, "pause")
        return self._connection.request_model(Schedule, "POST", path, idempotent=True)

    def resume(self, schedule_id: str) -> Schedule:
        path = build_path("schedules", schedule_id, "resume")
        return self._connection.request_model(Schedule, "POST", path, idempotent=True)

    def run(self, schedule_id: str) -> Job:
        path = build_path("schedules", schedule_id, "run")
        return self._connection.request_model(Job, "POST", path, idempotent=True)

    def remove(self, schedule_id: str) -> None:
        self._connection.delete_resource(build_path("schedules", schedule_id))
