"""Writes a static captioning page: the scripts, the model and ONNX Runtime Web."""

import json
import shutil
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.inference import postprocess
from captiond_core.inference.runner import TOP_K, RunnerInfo
from captiond_core.schemas.options import MAX_BEAMS, Options
from captiond_training.export.parity import WebBundle

RUNTIME_PACKAGE = "onnxruntime-web@1.31.1"
CONFIG_FILE = "model/captiond.json"
TEMPLATE_DIRECTORY = Path(__file__).with_name("page")
_RUNTIME_FILES = (
    "ort.wasm.min.mjs",
    "ort.webgpu.min.mjs",
    "ort-wasm-simd-threaded.mjs",
    "ort-wasm-simd-threaded.wasm",
    "ort-wasm-simd-threaded.asyncify.mjs",
    "ort-wasm-simd-threaded.asyncify.wasm",
)


def fetch_npm_package(package: str, cache_dir: Path) -> Path:
    """Return the cached archive of `package`. npm uses the user's registry and runs no scripts."""
    archive_path = cache_dir / "web" / f"{package.replace('/', '-')}.tgz"
    if archive_path.is_file():
        return archive_path
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    failure_reason = "npm is not installed"
    with TemporaryDirectory(dir=archive_path.parent) as download_directory:
        if npm_path := shutil.which("npm"):
            command = [npm_path, "pack", "--ignore-scripts", "--loglevel=error", package]
            result = subprocess.run(command, cwd=download_directory, capture_output=True, text=True)
            if result.returncode == 0:
                return next(Path(download_directory).glob("*.tgz")).replace(archive_path)
            failure_reason = result.stderr.strip().partition("\n")[0]
    raise CaptiondError(
        ErrorCode.MODEL_UNAVAILABLE,
        f"The page needs {package}, which could not be fetched: {failure_reason}. "
        f"Run `npm pack {package}` on another machine, and pass the file as --runtime.",
    )


def validate_runtime_archive(archive_path: Path) -> None:
    with suppress(tarfile.TarError, EOFError), tarfile.open(archive_path) as archive:
        if {f"package/dist/{name}" for name in _RUNTIME_FILES} <= set(archive.getnames()):
            return
    raise CaptiondError(
        ErrorCode.INVALID_REQUEST, f"{archive_path} is not the archive of {RUNTIME_PACKAGE}."
    )


def write_page(
    directory: Path, bundle: WebBundle, runner_info: RunnerInfo, runtime_archive: Path
) -> None:
    (directory / "model").mkdir(exist_ok=True)
    (directory / "runtime").mkdir(exist_ok=True)
    config = bundle.config | {
        "graphs": {name: f"model/{name}.onnx" for name in bundle.graphs},
        "tokenBytes": [token.decode("latin-1") for token in bundle.token_bytes],
        "eosTokenIds": sorted(runner_info.eos_token_ids),
        "needsPunctuation": runner_info.needs_punctuation,
        "defaultBeams": runner_info.beams,
        "maxBeams": MAX_BEAMS,
        "defaultMaxTokens": runner_info.get_token_limit(Options()),
        "maxTokensLimit": runner_info.max_tokens,
        "lengthPenalty": runner_info.length_penalty,
        "noRepeatNgram": runner_info.no_repeat_ngram,
        "topK": TOP_K,
        "trailingConnective": postprocess.TRAILING_CONNECTIVE.pattern,
    }
    (directory / CONFIG_FILE).write_text(json.dumps(config, separators=(",", ":")))
    for name in {"begin", "encodeOnGpu", *bundle.graphs}:  # includes a previous export's graphs
        (directory / f"model/{name}.onnx").unlink(missing_ok=True)
    for name, path in bundle.graphs.items():
        path.replace(directory / f"model/{name}.onnx")
    with tarfile.open(runtime_archive) as archive:
        for member in archive:
            name = member.name.removeprefix("package/dist/")
            if name in _RUNTIME_FILES and (file := archive.extractfile(member)):
                (directory / "runtime" / name).write_bytes(file.read())
    for path in TEMPLATE_DIRECTORY.iterdir():
        shutil.copyfile(path, directory / path.name)
