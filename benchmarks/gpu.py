"""Images per second on one GPU: captiond against transformers' `generate` at its best batch size.

Both read and decode the same files, and model loading is not timed. `generate` is also timed on
inputs that are already on the GPU, which bounds any data loader. Their logits are compared too.
"""

import argparse
import tempfile
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
from more_itertools import chunked
from PIL import Image

from benchmarks.report import format_range, print_hardware, print_ratio, print_target, time_call
from captiond_core.inference.captioner import Captioner
from captiond_core.inference.checkpoints.hub import find_checkpoint
from captiond_core.inference.devices import selection
from captiond_core.inference.models.smolvlm.torch_runner import SmolVlmTorchRunner
from captiond_core.schemas.options import Options
from captiond_core.settings import DEFAULT_MODEL, Settings
from tests.support import small_models
from tests.support.inference import build_model_input

FIXED_TOKEN_COUNT = 12  # about the mean caption length; random weights never end a sentence


def write_random_model(directory):
    """Save random weights of `DEFAULT_MODEL`'s shape. Byte-level tokens lengthen the prompt."""
    tokenizer = small_models.build_tokenizer([f"w{index}" for index in range(49_000)])
    tokenizer.add_tokens(
        ["<|im_start|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        special_tokens=True,
    )
    config = transformers.Idefics3Config(
        text_config={
            "model_type": "llama",
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": len(tokenizer),
        },
        vision_config={
            "hidden_size": 768,
            "num_attention_heads": 12,
            "image_size": 512,
            "patch_size": 16,
        },
        scale_factor=4,
        image_token_id=small_models.IMAGE_TOKEN_ID,
        pad_token_id=small_models.PAD_TOKEN_ID,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


class TransformersBaseline:
    def __init__(self, checkpoint, runner, *, has_random_weights):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            checkpoint.directory, dtype=runner._device.dtype
        )
        self.model.to(runner.info.device)
        if transformers.utils.is_torchvision_available():  # the faster image processor needs it
            processor_class = transformers.Idefics3ImageProcessor
        else:
            processor_class = transformers.Idefics3ImageProcessorPil
        tile_size = {"longest_edge": 512}
        self.image_processor = processor_class(
            max_image_size=tile_size, size=tile_size, do_image_splitting=False
        )
        self.detokenize = runner.detokenize
        if has_random_weights:
            self.stop_options = {
                "min_new_tokens": FIXED_TOKEN_COUNT,
                "max_new_tokens": FIXED_TOKEN_COUNT,
            }
            self.response_prefix = []
        else:
            stop_token_ids = runner.processor._tokenize(".<end_of_utterance>")
            self.stop_options = {"max_new_tokens": 28, "eos_token_id": stop_token_ids}
            self.response_prefix = runner.processor._tokenize(" A")

    def build_inputs(self, images, prompt):
        inputs = self.image_processor([[image] for image in images], return_tensors="pt")
        input_ids = torch.tensor([prompt] * len(images))
        inputs |= {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        return inputs.to(self.model.device, self.model.dtype)

    def load_batches(self, prompt, batch_size, paths):
        for batch_paths in chunked(paths, batch_size):
            images = [Image.open(path).convert("RGB") for path in batch_paths]
            yield self.build_inputs(images, prompt + self.response_prefix)

    def caption_batches(self, prompt, batches):
        for inputs in batches:
            output_ids = self.model.generate(**inputs, **self.stop_options)
            for token_ids in output_ids[:, len(prompt) :].tolist():
                self.detokenize(token_ids)


def measure_logprob_error(runner, baseline, inputs):
    """Return the maximum difference in a top-5 logprob, over six teacher-forced steps."""
    prompt = runner.processor.build_prompt(inputs[0])
    forced_ids = list(range(300, 306))
    images = [model_input.image.image for model_input in inputs]
    with torch.inference_mode():
        logits = baseline.model(**baseline.build_inputs(images, prompt + forced_ids)).logits
        expected_logprobs = logits[:, len(prompt) :].float().log_softmax(-1).cpu()
    batch, _ = runner.prefill(inputs, max_steps=len(forced_ids), max_sequences=len(inputs))
    errors = []
    for step, token_id in enumerate(forced_ids):
        actual_logprobs = batch.decode_step([token_id] * len(inputs))
        for expected, actual in zip(expected_logprobs[:, step], actual_logprobs, strict=True):
            differences = expected[actual.token_ids[:5]] - torch.tensor(actual.logprobs[:5])
            errors.append(differences.abs().max())
    return float(max(errors))


def measure_throughput(workload, paths):
    """Return images per second. `workload` synchronizes by copying its tokens to the host."""
    return len(paths) / time_call(workload, paths)[0]


def find_best_batch_size(workload_name, create_workload, batch_sizes, paths):
    """`create_workload(batch_size, paths)` returns a function that captions `paths`."""
    throughputs = {}
    for batch_size in batch_sizes:
        sample_paths = paths[: 2 * batch_size]
        try:
            workload = create_workload(batch_size, sample_paths)
            workload(sample_paths)
            throughputs[batch_size] = measure_throughput(workload, sample_paths)
        except torch.OutOfMemoryError:
            break
        print(f"{workload_name} at batch size {batch_size}: {throughputs[batch_size]:.1f} images/s")
    return max(throughputs, key=throughputs.get)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory that contains images/")
    parser.add_argument("--device", default="cuda", help="cpu is only a smoke test")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--images", type=int, default=2048)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 64, 128, 256, 512])
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    device = selection.resolve_device(arguments.device)
    settings = Settings()
    paths = list(islice(cycle(sorted((arguments.data / "images").iterdir())), arguments.images))

    with tempfile.TemporaryDirectory() as directory:
        model = write_random_model(directory) if arguments.random_weights else DEFAULT_MODEL
        checkpoint = find_checkpoint(model, settings)
        runner = SmolVlmTorchRunner(checkpoint, device)
        baseline = TransformersBaseline(
            checkpoint, runner, has_random_weights=arguments.random_weights
        )
    options = Options(max_tokens=FIXED_TOKEN_COUNT - 1 if arguments.random_weights else None)
    captioner = Captioner(runner, settings)

    print_hardware()
    device_name = "no GPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(device_name, runner.info.engine_build)
    inputs = [build_model_input(runner, path.read_bytes()) for path in paths[:3]]
    prompt = runner.processor.build_prompt(inputs[0])

    def run_captiond(paths):
        images = ((path, path.read_bytes(), options) for path in paths)
        for _, result in captioner.caption_images(images):
            assert result.caption.truncated or not arguments.random_weights

    def create_file_workload(batch_size, _):
        return lambda paths: baseline.caption_batches(
            prompt, baseline.load_batches(prompt, batch_size, paths)
        )

    def create_preloaded_workload(batch_size, paths):
        batches = list(baseline.load_batches(prompt, batch_size, paths))
        return lambda _: baseline.caption_batches(prompt, batches)

    factories = {"generate": create_file_workload, "generate alone": create_preloaded_workload}
    workloads = {"captiond": run_captiond}
    for name, create_workload in factories.items():
        batch_size = find_best_batch_size(name, create_workload, arguments.batches, paths)
        workloads[name] = create_workload(batch_size, paths)
    run_captiond(paths)  # captures the CUDA graphs
    throughputs = {name: [] for name in workloads}
    for _ in range(arguments.rounds):
        for name, workload in workloads.items():
            throughputs[name].append(measure_throughput(workload, paths))
    for name, samples in throughputs.items():
        print(f"{name}: {format_range(samples, 1)} images/s")
    for name in factories:
        label = f"throughput of captiond / {name}"
        print_ratio(label, throughputs["captiond"], throughputs[name], minimum=2)
    max_error = measure_logprob_error(runner, baseline, inputs)
    print_target(
        "maximum logprob error",
        f"{max_error:.3f}",
        "under 0.5 in half precision",
        is_met=max_error < 0.5,
    )


if __name__ == "__main__":
    main()
