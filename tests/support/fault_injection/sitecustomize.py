"""Patches worker processes, when this directory is on PYTHONPATH.

FAULT_INJECTION is a space-separated list of `name` or `name=argument`, with names from `FAULTS`.
"""

import ctypes
import os
import pkgutil
import signal
import sys
import time


def replace_attribute(target, value):
    """Set the dotted path `target` to `value`. Raise AttributeError if it does not exist."""
    owner_path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    if not hasattr(owner, name):
        raise AttributeError(f"cannot patch {target}, which does not exist")
    setattr(owner, name, value)


def inject_decoder_fault(effect):
    """Make a file that ends in b"POISON" kill the process or, with `effect="hangs"`, hang it."""
    from captiond_core.images.decode import decode_image

    if effect == "hangs":
        replace_attribute("captiond_worker.model_worker._BATCH_TIMEOUT_S", 2)

    def decode_or_crash(content, **arguments):
        if content.endswith(b"POISON"):
            if effect == "hangs":
                ctypes.PyDLL(None).sleep(3600)  # holds the GIL
            os.kill(os.getpid(), signal.SIGKILL)
        return decode_image(content, **arguments)

    replace_attribute("captiond_core.inference.preprocessor.decode_image", decode_or_crash)


def inject_latency(delay_seconds):
    """Sleep `delay_seconds` per image, so that a test can observe inference in progress."""
    from captiond_core.inference.batch import run_batch

    def run_batch_with_delay(runner, requests):
        for _ in requests:
            time.sleep(float(delay_seconds))
            yield
        yield from run_batch(runner, requests)

    replace_attribute("captiond_core.inference.batch.run_batch", run_batch_with_delay)


def stub_inference(side_px="512"):
    """Replace the model and beam search with a checksum of the pixels."""
    import zlib
    from types import SimpleNamespace

    from captiond_core.images.decode import ResizeSpec
    from captiond_core.inference.runner import RunnerInfo
    from captiond_core.schemas.capabilities import SMOLVLM_CAPABILITIES
    from captiond_core.schemas.items import Caption

    def run_stub_batch(runner, requests):
        yield from ()
        for request in requests:
            checksum = zlib.crc32(request.model_input.image.pixels[::64, ::64].tobytes())
            request.caption = Caption(text=f"Pixels {checksum:08x}.", confidence=1, truncated=False)

    resize_spec = ResizeSpec.from_square_side(int(side_px))
    runner = SimpleNamespace(
        info=RunnerInfo(
            revision="free",
            engine_build="free",
            capabilities=SMOLVLM_CAPABILITIES,
            supports_preemption=True,
            max_batch_size=16,
            eos_token_ids=frozenset(),
        ),
        get_resize_spec=lambda _: resize_spec,
        get_max_sequences=lambda _: 16,
        preprocess_input=lambda model_input: model_input,
        cancel_background_work=lambda: None,
    )
    replace_attribute("captiond_core.inference.captioner.load_runner", lambda _: runner)
    replace_attribute("captiond_core.inference.batch.run_batch", run_stub_batch)


def stub_image_io():
    """Skip fetching, storing and decoding. With `stub_inference`, only database work remains."""
    from PIL import Image

    from captiond_core.images.decode import DecodedImage

    async def fetch_stub_source(client, source, spool, settings, **_):
        spool.write(b"\xff\xd8\xff" + source.encode())

    image = DecodedImage(Image.new("RGB", (1, 1)), 1, 1)
    replace_attribute("captiond_worker.tasks.fetch.fetch_source", fetch_stub_source)
    replace_attribute("captiond_core.storage.s3.S3Storage.put", lambda *_, **__: None)
    replace_attribute("captiond_core.storage.s3.S3Storage.delete", lambda *_, **__: None)
    replace_attribute(
        "captiond_worker.staging.load_images", lambda _, items: ((item, b"") for item in items)
    )
    replace_attribute("captiond_core.inference.preprocessor.decode_image", lambda *_, **__: image)


def simulate_gpu():
    """Run the torch runner on the CPU, but report "cuda:0" to enable the GPU decoding threads."""
    from dataclasses import replace

    from captiond_core.inference.checkpoints.hub import find_checkpoint
    from captiond_core.inference.models.smolvlm.torch_runner import SmolVlmTorchRunner

    def load_torch_runner(settings):
        runner = SmolVlmTorchRunner(find_checkpoint(settings.model, settings), "cpu")
        runner.info = replace(runner.info, device="cuda:0")
        return runner

    replace_attribute("captiond_core.inference.captioner.load_runner", load_torch_runner)


def inject_incompatible_library():
    """Provide a `Tokenizer` that lacks a method, as in tokenizers 1.0."""
    from types import SimpleNamespace

    tokenizer_class = SimpleNamespace(from_file=lambda _: object())
    replace_attribute("captiond_core.inference.checkpoints.checkpoint.Tokenizer", tokenizer_class)


def inject_import_error():
    """Fail the import of a library that the model worker imports at startup."""

    class FailingFinder:
        def find_spec(self, name, *_):
            if name == "tokenizers":
                raise ImportError("libexample.so.1: cannot open shared object file")

    sys.meta_path.insert(0, FailingFinder())


def inject_kill_during_load():
    """Simulate the kernel's out-of-memory killer."""
    replace_attribute(
        "captiond_core.inference.captioner.load_runner",
        lambda _: os.kill(os.getpid(), signal.SIGKILL),
    )


FAULTS = {
    "inject_decoder_fault": inject_decoder_fault,
    "inject_latency": inject_latency,
    "stub_inference": stub_inference,
    "stub_image_io": stub_image_io,
    "simulate_gpu": simulate_gpu,
    "incompatible_library": inject_incompatible_library,
    "import_error": inject_import_error,
    "killed_while_loading": inject_kill_during_load,
}

for fault_spec in os.environ["FAULT_INJECTION"].split():
    fault_name, *fault_arguments = fault_spec.split("=")
    roles = {"model", "io"} if fault_name == "stub_image_io" else {"model"}
    if "--supervised" in sys.orig_argv and roles.intersection(sys.orig_argv):
        FAULTS[fault_name](*fault_arguments)
