"""One run of `captiond caption`: captions files in this process and reports progress."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from captiond.console import escape_unprintable, print_stderr
from captiond.output_file import ItemWriter
from captiond.progress import open_progress_bar
from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.filesystem.skip_reasons import format_counts
from captiond_core.filesystem.walk import find_images
from captiond_core.inference.captioner import Captioner
from captiond_core.offline import FileList, caption_files
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings


def caption_paths(
    paths: Sequence[Path], options: Options, settings: Settings, writer: ItemWriter
) -> int:
    """Write an item for each image under `paths`. Return the number of failed items."""
    failed_count = truncated_count = 0
    with closing(FileList(find_images(paths))) as files:
        skipped_count = files.skip_counts.total()
        if skipped_count:
            print_stderr(f"Skipped: {format_counts(files.skip_counts)}.")
        if not files.count:
            message = f"No images were found ({skipped_count} entries skipped)."
            raise CaptiondError(ErrorCode.NOT_FOUND, message)
        captioner = Captioner.load(settings)
        captioner.validate_options(options)
        started_at = time.perf_counter()
        with writer as write_item, open_progress_bar() as update_progress:
            for item in caption_files(captioner, files, options):
                write_item(item)
                truncated_count += item.truncated
                if item.error is not None:
                    failed_count += 1
                    print_stderr(f"{escape_unprintable(item.source)}: {item.error.message}")
                update_progress(item.index + 1, files.count, "")
    elapsed_s = time.perf_counter() - started_at
    if truncated_count:
        print_stderr(f"{truncated_count} truncated, by --max-tokens or the alt text length limit.")
    print_stderr(
        f"{files.count - failed_count} captioned, {failed_count} failed, "
        f"{skipped_count} skipped in {elapsed_s:.1f} s."
    )
    return failed_count
