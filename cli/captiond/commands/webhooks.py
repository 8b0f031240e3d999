"""`captiond webhooks`, through the API."""

import re
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import urlsplit

import typer

from captiond.console import format_local_time, print_stderr, print_table
from captiond.context import open_client
from captiond_core.urls import mask_url_password

if TYPE_CHECKING:
    from captiond_core.schemas.webhooks import Delivery

app = typer.Typer(help="Test, list and redeliver webhooks; manage endpoints and the secret.")
endpoints_app = typer.Typer(help="Endpoints that receive the events of all your jobs.")
app.add_typer(endpoints_app, name="endpoints")

_DURATION_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _parse_duration(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) *([smhd])|0", text.strip().lower())
    if match is None:
        raise typer.BadParameter("Expected a duration such as 90s, 30m, 12h or 7d.")
    return timedelta(**{_DURATION_UNITS[match[2]]: float(match[1])}) if match[2] else timedelta()


def _parse_timestamp(text: str) -> datetime:
    try:
        return datetime.now(UTC) - _parse_duration(text)
    except typer.BadParameter:
        pass
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter("Expected a time such as 2027-01-31T14:00, or 12h.") from None


SinceOption = Annotated[
    datetime | None,
    typer.Option(
        parser=_parse_timestamp, metavar="TIME", help="A date, a local time, or an age such as 12h."
    ),
]
StatusOption = Annotated[Literal["pending", "delivered", "failed"] | None, typer.Option()]
JobOption = Annotated[str | None, typer.Option("--job", metavar="JOB_ID")]
EndpointOption = Annotated[str | None, typer.Option("--endpoint", metavar="ENDPOINT_ID")]


@app.callback(invoke_without_command=True)
def _run_default_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_deliveries()


@app.command(name="list")
def list_deliveries(
    since: SinceOption = None,
    status: StatusOption = None,
    job: JobOption = None,
    endpoint: EndpointOption = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
) -> None:
    """List deliveries, newest first."""
    with open_client() as client:
        deliveries = client.webhooks.deliveries(
            since=since, status=status, job_id=job, endpoint_id=endpoint
        )
        rows = [
            [
                delivery.id,
                delivery.type,
                delivery.status,
                len(delivery.attempts),
                format_local_time(delivery.created_at),
                delivery.job_id or "-",
                urlsplit(delivery.url).netloc.rpartition("@")[2],
                _format_last_attempt(delivery),
            ]
            for delivery in islice(deliveries, limit)
        ]
    print_table(["ID", "TYPE", "STATUS", "ATTEMPTS", "CREATED", "JOB", "HOST", "LAST RESULT"], rows)


@app.command(name="show")
def show_delivery(delivery_id: Annotated[str, typer.Argument(metavar="DELIVERY_ID")]) -> None:
    """Print a delivery as JSON, with its event and every attempt."""
    with open_client() as client:
        print(client.webhooks.delivery(delivery_id).model_dump_json(indent=2))


@app.command(name="test")
def send_test_event(
    receiver: Annotated[str, typer.Argument(help="A URL, or an endpoint's id.")],
) -> None:
    """Send a signed test event. Exits with 1 unless the receiver accepts it."""
    target_field = "endpoint_id" if receiver.startswith("hook_") else "url"
    with open_client() as client:
        delivery = client.webhooks.test(**{target_field: receiver})
    if not delivery.attempts:
        print_stderr("Not sent yet. Check the broker and the I/O worker with `captiond doctor`.")
    else:
        print_stderr(f"{delivery.status.capitalize()}: {_format_last_attempt(delivery)}")
    raise typer.Exit(0 if delivery.status == "delivered" else 1)


@app.command(name="redeliver")
def redeliver_events(
    delivery_id: Annotated[str | None, typer.Argument(metavar="[DELIVERY_ID]")] = None,
    since: SinceOption = None,
    status: StatusOption = None,
    job: JobOption = None,
    endpoint: EndpointOption = None,
) -> None:
    """Redeliver one delivery, or all of your deliveries since a time."""
    with open_client() as client:
        if delivery_id and not any((since, status, job, endpoint)):
            client.webhooks.redeliver(delivery_id)
            delivery_count = 1
        elif since and not delivery_id:
            delivery_count = client.webhooks.redeliver_since(
                since, status=status, job_id=job, endpoint_id=endpoint
            )
        else:
            raise typer.BadParameter("Pass either DELIVERY_ID alone, or --since.")
    print_stderr(f"{delivery_count} queued for redelivery.")


@app.command(name="secret")
def print_secret() -> None:
    """Print the secret that signs your webhooks."""
    with open_client() as client:
        print(client.webhooks.secret().secret)


@app.command(name="rotate")
def rotate_secret(
    overlap: Annotated[
        str, typer.Option(help="How long the old secret stays valid; 0 revokes it now.")
    ] = "24h",
) -> None:
    """Generate a new secret and print it."""
    overlap_s = round(_parse_duration(overlap).total_seconds())
    with open_client() as client:
        secret = client.webhooks.rotate_secret(overlap_seconds=overlap_s)
    print(secret.secret)
    if secret.previous_expires_at:
        print_stderr(
            f"The old secret is valid until {format_local_time(secret.previous_expires_at)}."
        )


@endpoints_app.callback(invoke_without_command=True)
def _list_endpoints_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_endpoints()


@endpoints_app.command(name="list")
def list_endpoints() -> None:
    """List your endpoints."""
    with open_client() as client:
        rows = [
            [
                endpoint.id,
                "disabled" if endpoint.disabled else "active",
                ",".join(endpoint.events),
                ",".join(endpoint.header_names) or "-",
                endpoint.url,
            ]
            for endpoint in client.webhooks.endpoints()
        ]
    print_table(["ID", "STATUS", "EVENTS", "HEADERS", "URL"], rows)


@endpoints_app.command(name="add")
def add_endpoint(
    url: str,
    event: Annotated[
        list[str] | None,
        typer.Option(
            help="job.completed, job.cancelled, item.updated or items.settled. Repeatable.",
            show_default="all except items.settled",
        ),
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Sent with each request.")
    ] = None,
) -> None:
    """Add an endpoint and print its id."""
    headers = {}
    for header_line in header or []:
        if not re.match(r"\s*[^\s:=]+\s*:", header_line):
            raise typer.BadParameter("Expected 'Name: value'.", param_hint="--header")
        name, _, value = header_line.partition(":")
        headers[name.strip()] = value
    events = " ".join(event or []).replace(",", " ").split()
    with open_client() as client:
        print(client.webhooks.add_endpoint(url, events=events or None, headers=headers).id)


@endpoints_app.command(name="remove")
def remove_endpoint(endpoint: Annotated[str, typer.Argument(help="An id or a URL.")]) -> None:
    """Remove an endpoint with its deliveries."""
    with open_client() as client:
        ids_by_url = {
            listed_endpoint.url: listed_endpoint.id
            for listed_endpoint in client.webhooks.endpoints()
        }
        client.webhooks.remove_endpoint(ids_by_url.get(mask_url_password(endpoint), endpoint))
    print_stderr("Removed.")


def _format_last_attempt(delivery: "Delivery") -> str:
    attempts = [attempt for attempt in delivery.attempts if attempt.duration_ms is not None]
    if not attempts:
        return "Not sent: the endpoint is disabled." if delivery.status == "failed" else "-"
    attempt = attempts[-1]
    return attempt.error or f"{attempt.status_code} in {attempt.duration_ms:.0f} ms"
