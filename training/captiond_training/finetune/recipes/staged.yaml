# Full fine-tuning with gradual unfreezing: each stage trains more weights at a lower learning rate.
decoder: {epochs: 3, learning_rate: 0.0001}
upper_encoder: {epochs: 2, learning_rate: 0.00003, encoder_rate: 0.00001, blocks: 4}
everything: {epochs: 1, learning_rate: 0.00001, encoder_rate: 0.000003}
training: {batch_images: 8}
