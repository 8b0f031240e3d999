"""API keys. An admin key manages all keys; any other key lists and revokes its owner's keys."""

from typing import Annotated

from fastapi import APIRouter

from captiond_api.dependencies import UseBackends, UseCaller
from captiond_api.errors import describe_errors
from captiond_api.openapi import BODY_ERRORS
from captiond_api.request_body import read_json_body
from captiond_core.accounts import keys
from captiond_core.errors import ErrorCode
from captiond_core.schemas.accounts import KeyList, KeyRequest, NewKey

router = APIRouter(prefix="/v1/keys", tags=["keys"])


@router.get("")
def list_keys(backends: UseBackends, caller: UseCaller) -> KeyList:
    with backends.begin_read() as tx:
        return KeyList(keys=keys.list_visible_keys(tx, caller))


@router.post("", status_code=201, responses=BODY_ERRORS | describe_errors(ErrorCode.FORBIDDEN))
def create_key(
    backends: UseBackends,
    caller: UseCaller,
    body: Annotated[KeyRequest, read_json_body(KeyRequest)],
) -> NewKey:
    with backends.begin_write() as tx:
        return keys.create_key(tx, caller, body)


@router.delete(
    "/{key_id}",
    status_code=204,
    responses=describe_errors(ErrorCode.FORBIDDEN, ErrorCode.NOT_FOUND),
)
def revoke_key(backends: UseBackends, caller: UseCaller, key_id: str) -> None:
    """Revoke a key, which also ends its dashboard sessions."""
    with backends.begin_write() as tx:
        keys.revoke_visible_key(tx, caller, key_id)
