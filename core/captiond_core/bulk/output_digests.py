"""The database implementation of `OutputDigestStore`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from captiond_core.backends import Backends
from captiond_core.db.tables import output_digests


@dataclass(frozen=True)
class DatabaseDigestStore:
    backends: Backends
    owner_id: int

    def get(self, keys: Sequence[str]) -> dict[str, list[str]]:
        query = sa.select(output_digests.c.key, output_digests.c.digests).where(
            output_digests.c.owner_id == self.owner_id, output_digests.c.key.in_(keys)
        )
        with self.backends.begin_read() as tx:
            return {key: digests.split() for key, digests in tx.fetch_all(query)}

    def has_digest(self, content_digest: str) -> bool:
        query = (
            sa.select(output_digests.c.key)
            .filter_by(owner_id=self.owner_id)
            .where(output_digests.c.digests.contains(content_digest))
            .limit(1)
        )
        with self.backends.begin_read() as tx:
            return tx.fetch_one(query) is not None

    def put(self, digests: Mapping[str, list[str]]) -> None:
        if not digests:
            return
        rows = [{"key": key, "digests": " ".join(digests[key])} for key in sorted(digests)]
        with self.backends.begin_write() as tx:
            insert = tx.build_insert(output_digests).values(owner_id=self.owner_id)
            upsert = insert.on_conflict_do_update(
                index_elements=["owner_id", "key"], set_={"digests": insert.excluded.digests}
            )
            tx.execute(upsert, rows)
