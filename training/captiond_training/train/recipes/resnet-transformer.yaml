encoder: {kind: resnet50, image_size: 224}
decoder: {kind: transformer, width: 256, heads: 4, layers: 2, feed_forward: 768, dropout: 0.2}
training: {epochs: 8, learning_rate: 0.001}
