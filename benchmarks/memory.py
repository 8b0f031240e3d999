"""A model worker's resident memory during a job of photos of mixed sizes and formats."""

import random
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.inputs import create_parser, list_images
from benchmarks.report import print_hardware, print_target
from tests.support.http_server import StubHttpServer
from tests.support.sample_images import encode_image
from tests.support.service import Service

# The percentage of photos with each megapixel count and format.
WEIGHTS = {
    (0.3, "JPEG"): 39,
    (2, "JPEG"): 20,
    (12, "JPEG"): 20,
    (50, "JPEG"): 4,
    (1, "PNG"): 6,
    (8, "PNG"): 3,
    (2, "WEBP"): 4,
    (12, "HEIF"): 3,
    (48, "HEIF"): 1,
}
ENCODER_OPTIONS = {"PNG": {"compress_level": 1}, "HEIF": {"enc_params": {"preset": "ultrafast"}}}


def write_photos(source_paths, directory, photo_count):
    rng = random.Random(0)
    for index in range(photo_count):
        [(megapixels, image_format)] = rng.choices(list(WEIGHTS), WEIGHTS.values())
        photo = Image.open(source_paths[index % len(source_paths)]).convert("RGB")
        scale = (megapixels * 1e6 / (photo.width * photo.height)) ** 0.5 * rng.uniform(0.9, 1)
        size = (round(photo.width * scale), round(photo.height * scale))
        resized_photo = photo.resize(size, Image.Resampling.BILINEAR)
        options = ENCODER_OPTIONS.get(image_format, {})
        path = directory / str(index)
        path.write_bytes(encode_image(resized_photo, image_format, **options))
        yield path


def read_peak_rss_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()

    print_hardware()
    with tempfile.TemporaryDirectory() as directory, StubHttpServer() as origin:
        urls = [
            origin.add_route(lambda handler, path=path: handler.send_reply(200, path.read_bytes()))
            for path in write_photos(list_images(arguments.data), Path(directory), arguments.count)
        ]
        with Service(Path(directory)) as service:
            worker = service.get_worker_process("model")
            samples_by_quintile = [[] for _ in range(5)]
            job = service.client.submit(urls)
            while not job.is_finished:
                quintile = 5 * job.counts.succeeded // job.counts.total
                samples_by_quintile[quintile].append(worker.memory_info().rss / 1e6)
                time.sleep(0.5)
                job = service.client.job(job.id)
            peak_mb = read_peak_rss_mb(worker)

    medians = [statistics.median(samples) for samples in samples_by_quintile]
    print(f"{job.counts.succeeded} of {job.counts.total} captioned")
    print("Median RSS in MB per quintile:", *(f"{median:.0f}" for median in medians), "\n")
    print_target("peak memory", f"{peak_mb:.0f} MB", "under 1200 MB", is_met=peak_mb < 1200)
    growth_ratio = medians[-1] / medians[1]
    print_target(
        "quintile 5 / quintile 2", f"{growth_ratio:.3f}", "under 1.03", is_met=growth_ratio < 1.03
    )


if __name__ == "__main__":
    main()
