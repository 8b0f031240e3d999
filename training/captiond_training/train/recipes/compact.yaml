# The lowest inference cost: a small Transformer decoder on the DINOv2 class token and a 4 x 4 grid.
encoder: {kind: dinov2-small, image_size: 224, pool: 4}
decoder: {kind: transformer, width: 256, heads: 4, layers: 2, feed_forward: 768, dropout: 0.2}
training: {epochs: 20, learning_rate: 0.002, weight_decay: 0.1, patience: 8}
search: {beams: 5, length_penalty: 0.7}
