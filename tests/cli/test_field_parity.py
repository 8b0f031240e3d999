"""The flags and the typed client parameters must list the same fields as the request models."""

import inspect
from typing import get_type_hints

import pytest

from captiond import Client
from captiond.client.params import BulkJobParams, SubmitSourceParams
from captiond.commands.bulk import caption_source
from captiond.commands.options import CAPTION_FLAGS
from captiond.commands.schedule import add_schedule
from captiond_core.schemas.bulk import BulkJobSpec, ScheduleRequest, SidecarOptions, SourceRequest
from captiond_core.schemas.jobs import JobFields
from captiond_core.schemas.options import Options

API_ONLY_FIELDS = {"metadata", "webhook_events", "sender", "witness"}


def test_caption_flags_match_options_fields():
    assert {"model", *CAPTION_FLAGS} == set(Options.model_fields)


@pytest.mark.parametrize(
    ("command", "request_type", "cli_only_flags"),
    [
        (caption_source, SourceRequest, {"detach", "upload", "device", "threads"}),
        (add_schedule, ScheduleRequest, set()),
    ],
)
def test_command_flags_match_request_fields(command, request_type, cli_only_flags):
    expected_flags = set(request_type.model_fields) - API_ONLY_FIELDS - {"options"}
    expected_flags |= set(Options.model_fields)
    expected_flags |= {f"sidecars_{name}" for name in SidecarOptions.model_fields}
    assert set(inspect.signature(command).parameters) == expected_flags | cli_only_flags


@pytest.mark.parametrize(
    ("params_type", "request_type"),
    [(BulkJobParams, BulkJobSpec), (SubmitSourceParams, SourceRequest)],
)
def test_client_params_match_request_fields(params_type, request_type):
    assert {"source", *get_type_hints(params_type)} == set(request_type.model_fields)


def test_client_submit_parameters_match_job_fields():
    parameters = set(inspect.signature(Client.submit).parameters)
    assert parameters - {"self", "images", "idempotency_key"} == set(JobFields.model_fields)
