"""Tuned baselines for the default model: transformers and OpenVINO.

Run this file as a script, because optimum-intel needs a separate environment. Prints JSON.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then use a stub that sends nothing

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
INSTRUCTION = "Provide a one-sentence caption for the provided image.\n"


def load_model(runtime, export_directory):
    if runtime == "transformers":
        has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        dtype = torch.bfloat16 if has_bf16 else torch.float32
        return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).eval(), dtype

    from optimum.intel import OVModelForVisualCausalLM, OVWeightQuantizationConfig

    if not export_directory.exists():
        quantization_config = OVWeightQuantizationConfig(bits=8)
        model = OVModelForVisualCausalLM.from_pretrained(
            MODEL, quantization_config=quantization_config
        )
        model.save_pretrained(export_directory)
    return OVModelForVisualCausalLM.from_pretrained(export_directory), torch.float32


def caption_batch(model, dtype, processor, paths):
    content = [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]
    messages = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True) + " A"
    images = [[Image.open(path).convert("RGB")] for path in paths]
    inputs = processor(text=[prompt] * len(paths), images=images, return_tensors="pt")
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    eos_token_ids = processor.tokenizer.convert_tokens_to_ids([".", "<end_of_utterance>"])
    with torch.inference_mode():
        output_ids = model.generate(
            **inputs, max_new_tokens=28, do_sample=False, eos_token_id=eos_token_ids
        )
    new_token_ids = output_ids[:, inputs["input_ids"].shape[1] :]
    return ["A" + text for text in processor.batch_decode(new_token_ids, skip_special_tokens=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["transformers", "openvino"])
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--export", type=Path, help="the OpenVINO model's directory")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--cold", action="store_true", help="skip the warm-up batch")
    arguments = parser.parse_args()

    model, dtype = load_model(arguments.runtime, arguments.export)
    processor = AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=False, size={"longest_edge": 512}
    )
    paths = sorted(arguments.image_directory.iterdir())
    if not arguments.cold:
        caption_batch(model, dtype, processor, paths[:2])

    started_at = time.perf_counter()
    captions = []
    for start_index in range(0, len(paths), arguments.batch_size):
        captions += caption_batch(
            model, dtype, processor, paths[start_index : start_index + arguments.batch_size]
        )
    elapsed_s = time.perf_counter() - started_at
    captions_by_name = {path.name: text for path, text in zip(paths, captions, strict=True)}
    print(json.dumps({"seconds": elapsed_s, "captions": captions_by_name}))


if __name__ == "__main__":
    main()
