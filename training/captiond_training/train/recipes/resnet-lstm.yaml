encoder: {kind: resnet50, image_size: 224}
decoder: {kind: lstm, embedding: 256, units: 512, dropout: 0.3}
training: {epochs: 8, learning_rate: 0.003}
