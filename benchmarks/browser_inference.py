"""The page that `captiond export --web` writes, compared with Python on the same graphs."""

import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.inputs import create_parser, list_images, sample_evenly
from benchmarks.report import print_hardware, time_call
from benchmarks.throughput import run_command_or_exit
from captiond_core.inference.captioner import Captioner
from captiond_core.settings import Settings
from tests.support.web_page import (
    caption_image_in_page,
    caption_image_in_python,
    open_page,
    select_image,
    wait_for_status,
)

IMAGE_COUNT = 20
MAX_TOKENS = 48


def measure_page_caption(page, content):
    """Return the elapsed seconds that the page reports, and its caption."""
    select_image(page, content)
    elapsed_s = float(re.search(r"([\d.]+) s,", wait_for_status(page))[1])
    return elapsed_s, page.locator("#caption").inner_text()


def main():
    parser = create_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--int8", action="store_true")
    arguments = parser.parse_args()
    flags = ["--int8"] if arguments.int8 else []
    paths = sample_evenly(list_images(arguments.data), IMAGE_COUNT)
    contents = [path.read_bytes() for path in paths]
    print_hardware()
    with tempfile.TemporaryDirectory() as directory:
        model_directory, site_directory = Path(directory, "model"), Path(directory, "site")
        run_command_or_exit("export", arguments.model, "--output", model_directory, *flags)
        run_command_or_exit("export", model_directory, "--web", site_directory, *flags)
        captioner = Captioner.load(Settings(model=str(model_directory), device="cpu"))
        site_bytes = sum(path.stat().st_size for path in site_directory.rglob("*"))
        with open_page(site_directory) as (page, _):
            elapsed_s, status = time_call(wait_for_status, page)
            print(f"{site_bytes / 1e6:.0f} MB, loaded in {elapsed_s:.1f} s. {status}")
            for search_args in [(1, MAX_TOKENS), (3, MAX_TOKENS)]:
                list(
                    caption_image_in_page(page, contents[-1], [search_args])
                )  # sets the page's controls
                page_results = [measure_page_caption(page, content) for content in contents]
                python_results = [
                    time_call(caption_image_in_python, captioner, content, *search_args)
                    for content in contents
                ]
                page_ms, python_ms = (
                    1000 * statistics.median(elapsed_s for elapsed_s, _ in results)
                    for results in (page_results, python_results)
                )
                equal_count = sum(
                    page_caption == python_caption
                    for (_, page_caption), (_, (python_caption, _)) in zip(
                        page_results, python_results, strict=True
                    )
                )
                print(
                    f"{search_args[0]} beams: {page_ms:.0f} ms on the page, {python_ms:.0f} ms in "
                    f"Python; {equal_count} of {len(contents)} captions are the same"
                )


if __name__ == "__main__":
    main()
