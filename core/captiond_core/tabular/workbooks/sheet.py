"""A sparse worksheet."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from captiond_core.tabular.text import to_cell


@dataclass
class Sheet:
    """Row and column indexes are 0-based."""

    name: str
    rows: dict[int, dict[int, str]] = field(default_factory=dict)  # filled cells only
    links: dict[tuple[int, int], str] = field(default_factory=dict)

    def set_cell(self, row_index: int, column_index: int, value: object) -> None:
        if cell := to_cell(value):
            self.rows.setdefault(row_index, {})[column_index] = cell

    def set_row(
        self, row_index: int, values: Iterable[object], first_column_index: int = 0
    ) -> None:
        cells = {
            column_index: cell
            for column_index, value in enumerate(values, first_column_index)
            if value != "" and (cell := to_cell(value))
        }
        if cells:
            self.rows[row_index] = cells
