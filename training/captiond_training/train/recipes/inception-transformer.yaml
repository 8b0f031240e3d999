encoder: {kind: inception-v3, image_size: 299}
decoder: {kind: transformer, width: 512, heads: 8, layers: 1, encoder_layers: 1, feed_forward: 512, dropout: 0.2}
training: {epochs: 6, learning_rate: 0.0006}
