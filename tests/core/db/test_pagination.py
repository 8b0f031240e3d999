"""Keyset pagination on both databases."""

import pytest
import sqlalchemy as sa

from captiond_core.db.pagination import iter_pages
from captiond_core.db.tables import items


@pytest.mark.parametrize(("page_size", "expected_sizes"), [(4, [4, 2]), (3, [3, 3]), (7, [6])])
def test_pages_cover_every_row_once_in_key_order(job_harness, page_size, expected_sizes):
    job_ids = [job_harness.submit_job(["a", "b", "c"]) for _ in range(2)]
    order_by = [items.c.position, items.c.job_id]
    query = sa.select(*order_by)

    pages = list(
        iter_pages(job_harness.backends.begin_read, query, order_by=order_by, page_size=page_size)
    )

    assert [len(page) for page in pages] == expected_sizes
    expected_keys = [(position, job_id) for position in range(3) for job_id in job_ids]
    assert [tuple(row) for page in pages for row in page] == expected_keys
