"""Formats the summary lines of a finished bulk job."""

from collections import Counter
from collections.abc import Iterator

from captiond.console import escape_unprintable
from captiond_core.filesystem.skip_reasons import format_counts
from captiond_core.formatting import format_duration
from captiond_core.schemas.bulk import SourceRequest
from captiond_core.schemas.jobs import BulkProgress, Job, ScanReport, SidecarReport


def summarize_dry_run(job: Job, progress: BulkProgress, request: SourceRequest) -> Iterator[str]:
    scan_report = progress.scan
    yield from _summarize_scan(scan_report)
    due_count = min(scan_report.due_count, request.limit or scan_report.due_count)
    counts_text = _join_counts(
        {"new": scan_report.new, "changed": scan_report.changed, "to redo": scan_report.redone}
    )
    suffix = f" ({counts_text})" if counts_text else ""
    yield f"Would caption {due_count:,} of {_format_image_count(scan_report.found)}{suffix}."
    if unprocessed_text := _join_counts(_get_unprocessed_counts(job, progress)):
        yield f"{unprocessed_text}."
    if request.prune and scan_report.gone:
        qualifier = "including" if request.delete_corrections else "except"
        yield f"Would delete the stored data of missing files, {qualifier} corrections."
    if due_count and progress.estimated_seconds is None:
        yield "No time estimate is available, because no worker has run the model."
    elif due_count and progress.estimated_seconds is not None:
        duration = format_duration(progress.estimated_seconds)
        yield f"Estimated time: {duration}; less if some files are duplicates."


def summarize_run(
    job: Job,
    progress: BulkProgress,
    sidecar_report: SidecarReport | None,
    *,
    cached_count: int,
    elapsed_s: float,
) -> Iterator[str]:
    if progress.renamed_from is not None:
        yield escape_unprintable(f"This source was renamed from {progress.renamed_from}.")
    yield from _summarize_scan(progress.scan)
    yield from map(escape_unprintable, progress.corrections.notes)
    correction_counts = {
        "kept but not used, because the image changed": progress.corrections.outdated,
        "kept for missing files (see --delete-corrections)": progress.corrections.kept,
        "deleted": progress.corrections.deleted,
    }
    if any(correction_counts.values()):
        yield f"Corrections: {_join_counts(correction_counts)}."
    if sidecar_report is not None:
        yield from map(escape_unprintable, sidecar_report.notes)
        sidecar_counts = {
            "written": sidecar_report.written,
            "of them replacing other text": sidecar_report.replaced,
            "kept with their existing text (see --overwrite)": sidecar_report.kept,
            "skipped for a name conflict": sidecar_report.clashes,
            "failed": sidecar_report.failed,
        }
        yield f"Sidecars: {_join_counts(sidecar_counts, required_label='written')}."
    image_counts = {
        "captioned": job.counts.succeeded - cached_count,
        "cached": cached_count,
        "failed": job.counts.failed,
        "cancelled": job.counts.cancelled,
        "deferred to another run": max(0, progress.scan.due_count - job.counts.total),
        **_get_unprocessed_counts(job, progress),
        "pruned": progress.pruned,
    }
    summary = _join_counts(image_counts, required_label="captioned")
    yield f"{_format_image_count(progress.scan.found)} in {format_duration(elapsed_s)}: {summary}."


def _summarize_scan(scan_report: ScanReport) -> Iterator[str]:
    yield from map(escape_unprintable, scan_report.notes)
    if scan_report.skipped_by_reason:
        yield escape_unprintable(
            f"Skipped ({format_counts(Counter(scan_report.skipped_by_reason))})."
        )


def _get_unprocessed_counts(job: Job, progress: BulkProgress) -> dict[str, int]:
    return {
        "unchanged": progress.scan.unchanged,
        "unchanged since they failed": progress.scan.failed_before,
        "missing": progress.scan.gone,
        "skipped": job.counts.skipped,
        "unreadable directories": progress.scan.unlisted_folders,
    }


def _join_counts(counts: dict[str, int], *, required_label: str = "") -> str:
    """Format `counts` as a comma-separated list. Omit zeros, except for `required_label`."""
    return ", ".join(
        f"{count:,} {label}" for label, count in counts.items() if count or label == required_label
    )


def _format_image_count(image_count: int) -> str:
    return "1 image" if image_count == 1 else f"{image_count:,} images"
