"""Only `captiond_core.jobs` builds statements that write the `jobs` and `items` tables."""

import re
from pathlib import Path

import captiond_core

CORE_DIRECTORY = Path(captiond_core.__file__).parent
WRITE_PATTERN = re.compile(
    r"""
    \b (insert | update | delete | build_insert | insert_rows | update_rows)
        \( \s* (tx, \s*)? (tables\.)? (jobs | items) \s* [,)]
    | \b (jobs | items) \. (insert | update | delete) \( \)
    | \b (INSERT \s INTO | UPDATE | DELETE \s FROM) \s (jobs | items) \b
    """,
    re.VERBOSE,
)


def test_only_the_jobs_package_writes_jobs_and_items():
    writer_names = {
        path.relative_to(CORE_DIRECTORY).parts[0]
        for path in CORE_DIRECTORY.rglob("*.py")
        if WRITE_PATTERN.search(path.read_text())
    }
    assert writer_names == {"jobs"}
