# LoRA adapters in the decoder, trained on cached encoder features. Recommended on a CPU.
lora: {epochs: 3, learning_rate: 0.0005, rank: 16}
training: {batch_images: 4, label_smoothing: 0}
