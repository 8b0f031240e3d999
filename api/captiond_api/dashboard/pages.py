"""Routes that render the dashboard's pages."""

from contextlib import suppress
from datetime import date, timedelta
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response

from captiond_api.dashboard.rendering import PageRoute, render_page
from captiond_api.dependencies import UseBackends, UseCaller
from captiond_api.request_body import validate_model
from captiond_api.routes.items import SearchQuery
from captiond_api.routes.models import list_models
from captiond_core.accounts import keys
from captiond_core.bulk import schedules
from captiond_core.jobs import queries as job_queries
from captiond_core.monitoring import overview
from captiond_core.schemas.jobs import JOB_ID_PATTERN, JobStatus
from captiond_core.schemas.options import Options
from captiond_core.schemas.search import ItemFilter
from captiond_core.schemas.webhooks import DELIVERY_ID_PATTERN, DeliveryFilter, DeliveryStatus
from captiond_core.search import queries as search_queries
from captiond_core.webhooks import deliveries, endpoints
from captiond_core.workers.registry import WorkerRegistry

router = APIRouter(route_class=PageRoute, include_in_schema=False)

JobId = Annotated[str | None, Query(pattern=JOB_ID_PATTERN)]

_PAGE_SIZE = 48
_PREVIEW_SIZE = 5
_REVIEW_CURSOR_PATTERN = r"^[01](\.[0-9]{1,20})?_[0-9]{1,18}$"  # confidence, "_", result id
_OPTION_SCHEMAS = {
    name: {"enum": None} | schema | schema.get("anyOf", [{}])[0]
    for name, schema in Options.model_json_schema()["properties"].items()
    if name != "model"
}


@router.get("/")
def show_overview(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    hours: Annotated[int, Query(ge=1, le=24)] = 1,
) -> Response:
    with backends.begin_read() as tx:
        registry = WorkerRegistry(tx)
        periods, error_counts = overview.get_throughput(tx, caller, window_hours=hours)
        active_schedules = [
            schedule for schedule in schedules.list_schedules(tx, caller) if schedule.next_run_at
        ]
        active_schedules.sort(key=lambda schedule: schedule.next_run_at or tx.now)
        return render_page(
            request,
            "overview",
            hours=hours,
            backlog=overview.get_backlog(tx, caller, registry),
            periods=periods,
            error_counts=error_counts,
            latencies_ms=overview.get_stage_latencies_ms(tx, caller),
            latency_sample_size=overview.LATENCY_SAMPLE_SIZE,
            workers=registry.get_live_workers("model"),
            unavailable_reason=registry.get_unavailable_reason(backends.settings.model),
            schedules=active_schedules[:_PREVIEW_SIZE],
        )


@router.get("/results")
def show_results(request: Request, backends: UseBackends, caller: UseCaller) -> Response:
    parameters: dict[str, Any] = {
        name: value.strip()
        for name, value in request.query_params.items()
        if value.strip() and name in SearchQuery.model_fields
    }
    # The form's end date is inclusive, and the filter's `until` is exclusive.
    with suppress(KeyError, ValueError, OverflowError):
        parameters["until"] = date.fromisoformat(parameters["until"]) + timedelta(days=1)
    query = validate_model(SearchQuery, parameters)
    filters = query.model_dump(mode="json", include=set(ItemFilter.model_fields), exclude_none=True)
    before_id = int(query.cursor) if query.cursor else None
    with backends.begin_read() as tx:
        return render_page(
            request,
            "results",
            page=search_queries.list_results(
                tx, caller, query, limit=_PAGE_SIZE, before_id=before_id
            ),
            models=WorkerRegistry(tx).get_model_names(backends.settings.model),
            jobs=job_queries.list_jobs(tx, caller, limit=20, before_id=None, status=None).jobs,
            filters=filters,
            export_query=urlencode(filters),
        )


@router.get("/review")
def show_review(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    job_id: JobId = None,
    cursor: Annotated[str | None, Query(alias="after", pattern=_REVIEW_CURSOR_PATTERN)] = None,
    item_id: Annotated[str | None, Query(alias="item")] = None,
) -> Response:
    item = next_cursor = None
    with backends.begin_read() as tx:
        if item_id is not None:
            item = search_queries.get_item(tx, caller, item_id)
        elif review_entry := search_queries.get_next_review_item(
            tx, caller, job_id=job_id, cursor=_parse_review_cursor(cursor)
        ):
            item, (confidence, result_id) = review_entry
            next_cursor = f"{confidence:.6f}_{result_id}"
    return render_page(request, "review", item=item, next_cursor=next_cursor)


def _parse_review_cursor(cursor: str | None) -> tuple[float, int] | None:
    if cursor is None:
        return None
    confidence, _, result_id = cursor.partition("_")
    return float(confidence), int(result_id)


@router.get("/jobs")
def show_jobs(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    cursor: JobId = None,
    status: JobStatus | None = None,
) -> Response:
    with backends.begin_read() as tx:
        page = job_queries.list_jobs(tx, caller, limit=_PAGE_SIZE, before_id=cursor, status=status)
    return render_page(request, "jobs", page=page, statuses=list(JobStatus))


@router.get("/jobs/{job_id}")
def show_job(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    job_id: str,
    cursor: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    with backends.begin_read() as tx:
        job = job_queries.get_job(tx, caller, job_id)
        item_page = job_queries.list_items(
            tx, caller, job_id, limit=_PAGE_SIZE, start_position=cursor
        )
        delivery_page = deliveries.list_deliveries(
            tx, caller, DeliveryFilter(job_id=job.id), limit=_PREVIEW_SIZE, before_id=None
        )
    return render_page(request, "job", job=job, item_page=item_page, delivery_page=delivery_page)


@router.get("/webhooks")
def show_webhooks(
    request: Request,
    backends: UseBackends,
    caller: UseCaller,
    job_id: JobId = None,
    status: DeliveryStatus | None = None,
    cursor: Annotated[str | None, Query(pattern=DELIVERY_ID_PATTERN)] = None,
) -> Response:
    filters = DeliveryFilter(job_id=job_id, status=status)
    with backends.begin_read() as tx:
        return render_page(
            request,
            "webhooks",
            page=deliveries.list_deliveries(
                tx, caller, filters, limit=_PAGE_SIZE, before_id=cursor
            ),
            endpoints=endpoints.list_endpoints(tx, caller),
            statuses=list(DeliveryStatus),
        )


@router.get("/schedules")
def show_schedules(request: Request, backends: UseBackends, caller: UseCaller) -> Response:
    with backends.begin_read() as tx:
        return render_page(request, "schedules", schedules=schedules.list_schedules(tx, caller))


@router.get("/keys")
def show_keys(request: Request, backends: UseBackends, caller: UseCaller) -> Response:
    with backends.begin_read() as tx:
        return render_page(request, "keys", keys=keys.list_visible_keys(tx, caller))


@router.get("/try")
def show_caption_form(request: Request, backends: UseBackends, _: UseCaller) -> Response:
    models = list_models(backends).models
    return render_page(request, "try", models=models, option_schemas=_OPTION_SCHEMAS)
