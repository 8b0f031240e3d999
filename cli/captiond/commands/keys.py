"""`captiond keys`. These commands access the database directly, and need no key or server."""

from typing import Annotated

import typer

from captiond.console import format_local_time, print_stderr, print_table
from captiond.context import configure_process, open_backends

app = typer.Typer(no_args_is_help=True, help="Create, list and revoke API keys.")


@app.command(name="create")
def create_key(
    owner: Annotated[str, typer.Argument(help="The key's owner. An owner's keys share jobs.")],
    admin: Annotated[bool, typer.Option("--admin", help="Grant access to all jobs.")] = False,
) -> None:
    """Create a key and print it. Only its hash is stored, so it cannot be shown again."""
    from captiond_core.accounts import keys

    key = keys.generate_key()
    with open_backends(configure_process()) as backends, backends.begin_write() as tx:
        keys.add_key(tx, key, owner=owner.strip(), admin=admin)
    print(key)


@app.command(name="list")
def list_keys() -> None:
    """List the keys."""
    from captiond_core.accounts import keys

    with open_backends(configure_process()) as backends, backends.begin_read() as tx:
        api_keys = keys.list_keys(tx)
    print_table(
        ["ID", "OWNER", "ROLE", "CREATED", "STATUS"],
        (
            [
                key.id,
                key.owner,
                "admin" if key.admin else "user",
                format_local_time(key.created_at),
                "revoked" if key.revoked_at else "active",
            ]
            for key in api_keys
        ),
    )


@app.command(name="revoke")
def revoke_key(key: Annotated[str, typer.Argument(help="A key's id, or the key itself.")]) -> None:
    """Revoke a key immediately. Its owner's jobs are kept."""
    from captiond_core.accounts import keys

    with open_backends(configure_process()) as backends, backends.begin_write() as tx:
        keys.revoke_key(tx, key)
    print_stderr("Revoked.")
