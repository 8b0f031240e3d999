"""The training history, with one record per validation, and early stopping based on it."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HistoryRecord = dict[str, Any]

HISTORY_FILE = "history.csv"
HISTORY_PLOT_FILE = "history.png"
_SERIES_BY_TITLE = {
    "Loss": {"training": "train_loss", "validation": "validation_loss"},
    "Token accuracy": {"training": "train_accuracy", "validation": "validation_accuracy"},
    "CIDEr-D, greedy": {"validation": "validation_cider"},
}
_SERIES_COLORS = {"training": "C0", "validation": "C1"}


def find_best_record(history: Sequence[HistoryRecord]) -> HistoryRecord:
    """Return the record with the highest CIDEr-D, breaking ties by the lowest validation loss."""
    return max(history, key=lambda record: (record["validation_cider"], -record["validation_loss"]))


def should_stop_early(
    history: Sequence[HistoryRecord], patience: int, *, stage: str | None = None
) -> bool:
    """Return whether the best record is followed by at least `patience` records of `stage`."""
    if not history:
        return False
    records_after_best = history[history.index(find_best_record(history)) + 1 :]
    return sum(record.get("stage") == stage for record in records_after_best) >= patience


def format_metrics(record: HistoryRecord) -> str:
    return (
        f"loss {record['train_loss']:.2f}; "
        f"validation perplexity {record['validation_perplexity']:.1f}, accuracy "
        f"{record['validation_accuracy']:.1%}, CIDEr-D {record['validation_cider']:.3f}; "
        f"{record['seconds']:.0f} s"
    )


def write_history(directory: Path, history: Sequence[HistoryRecord]) -> None:
    with (directory / HISTORY_FILE).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(history[0]))
        writer.writeheader()
        writer.writerows(history)


def plot_history(directory: Path, history: Sequence[HistoryRecord]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    epochs = [record["epoch"] for record in history]
    for axes, (title, columns_by_label) in zip(
        figure.subplots(1, 3), _SERIES_BY_TITLE.items(), strict=True
    ):
        for label, column in columns_by_label.items():
            values = [record[column] for record in history]
            axes.plot(epochs, values, "o-", color=_SERIES_COLORS[label], label=label)
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True)
        axes.legend()
    figure.savefig(directory / HISTORY_PLOT_FILE)
