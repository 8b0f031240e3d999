"""The Keras decoders. `call` is for teacher forcing; `prefill` and `decode_step` generate.

`decode_step` returns the logits, the next step's state and the attention on each image position.
Layer and weight names are keys in model.safetensors, so they must not change.
"""

import math
from typing import Any

from captiond_core.inference.models.encoder_decoder.framework import keras, tf
from captiond_core.inference.models.encoder_decoder.manifest import (
    LstmSpec,
    Manifest,
    TransformerSpec,
)
from captiond_core.inference.models.encoder_decoder.vocabulary import START_TOKEN_ID

Tensor = Any
layers = keras.layers

_MASKED_SCORE = -1e9


def build_decoder(manifest: Manifest) -> Any:
    spec = manifest.decoder
    decoder = _Lstm(spec, manifest) if isinstance(spec, LstmSpec) else _Transformer(spec, manifest)
    decoder(tf.zeros((1, *manifest.features)), tf.ones((1, 1, 2), tf.int32))  # creates the weights
    return decoder


class _Decoder(keras.Model):  # type: ignore[misc]
    def build(self, *_: Any) -> None:
        """Do nothing: each layer is built by its first call."""

    def call(self, features: Tensor, tokens: Tensor, training: bool = False) -> Tensor:
        """Return logits for the non-padding `tokens`, of shape (images, captions, positions)."""
        hidden_states = self.decode_sequences(
            self.encode_memory(features, training), tokens, training
        )
        return self.compute_logits(tf.boolean_mask(hidden_states, tokens > 0))

    def prefill(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the outputs of `decode_step` for the start token, followed by the memory."""
        memory = self.encode_memory(features, training=False)
        start_tokens = tf.fill(tf.shape(features)[:1], START_TOKEN_ID)
        return *self.decode_step(start_tokens, memory, None), memory


class _Lstm(_Decoder):
    """The image embedding sets the initial state, and is added to every token embedding."""

    def __init__(self, spec: LstmSpec, manifest: Manifest) -> None:
        super().__init__(name="decoder")
        self.feature_norm = layers.LayerNormalization(name="feature_norm")
        # Small initial weights keep the image embedding from dominating the token embedding.
        initializer = keras.initializers.RandomNormal(stddev=0.1 * manifest.features[1] ** -0.5)
        self.image_projection = layers.Dense(
            spec.embedding, kernel_initializer=initializer, name="image"
        )
        self.state_projection = layers.Dense(spec.units, "tanh", name="first_state")
        self.embedding = layers.Embedding(
            manifest.vocabulary_size,
            spec.embedding,
            keras.initializers.RandomNormal(stddev=1),
            name="words",
        )
        self.lstm = layers.LSTM(spec.units, return_sequences=True, name="lstm")
        self.lm_head = layers.Dense(manifest.vocabulary_size, name="logits")
        self.dropout = layers.Dropout(spec.dropout)

    def encode_memory(self, features: Tensor, training: bool) -> Tensor:
        pooled_features = self.feature_norm(tf.reduce_mean(features, 1))
        return self.image_projection(self.dropout(pooled_features, training=training))

    def decode_sequences(self, memory: Tensor, tokens: Tensor, training: bool) -> Tensor:
        image_count, caption_count, length = tf.unstack(tf.shape(tokens))
        memory = tf.repeat(memory, caption_count, 0)
        x = self.embedding(tf.reshape(tokens, (-1, length))) + memory[:, None]
        state = self.state_projection(memory)
        x = self.lstm(self.dropout(x, training=training), initial_state=[state, state])
        x = self.dropout(x, training=training)
        return tf.reshape(x, (image_count, caption_count, length, x.shape[-1]))

    def decode_step(
        self, tokens: Tensor, memory: Tensor, past: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        state = [self.state_projection(memory)] * 2 if past is None else tf.unstack(past, axis=1)
        x, state = self.lstm.cell(self.embedding(tokens) + memory, state)
        return self.compute_logits(x), tf.stack(state, 1), tf.ones_like(x[:, :1])

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.lm_head(x)


class _Attention(layers.Layer):  # type: ignore[name-defined, misc]
    def __init__(self, spec: TransformerSpec, name: str) -> None:
        super().__init__(name=name)
        self.num_heads = spec.heads
        self.head_dim = spec.width // spec.heads
        self.norm = layers.LayerNormalization(epsilon=1e-5, name=f"{name}_norm")
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            layers.Dense(spec.width, name=f"{name}_{suffix}")
            for suffix in ("query", "key", "value", "out")
        )

    def project_kv(self, x: Tensor) -> Tensor:
        """Return keys and values, of shape (batch, 2, heads, positions, head_dim)."""
        return tf.stack([self._split_heads(self.k_proj(x)), self._split_heads(self.v_proj(x))], 1)

    def compute_attention(
        self, x: Tensor, kv: Tensor, bias: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the attention weights."""
        keys, values = tf.unstack(kv, 2, axis=1)
        queries = self._split_heads(self.q_proj(x)) / math.sqrt(self.head_dim)
        scores = tf.matmul(queries, keys, transpose_b=True)
        weights = tf.nn.softmax(scores if bias is None else scores + bias)
        output = tf.transpose(tf.matmul(weights, values), (0, 2, 1, 3))
        output = tf.reshape(output, (tf.shape(x)[0], -1, self.num_heads * self.head_dim))
        return self.out_proj(output), weights

    def _split_heads(self, x: Tensor) -> Tensor:
        x = tf.reshape(x, (tf.shape(x)[0], -1, self.num_heads, self.head_dim))
        return tf.transpose(x, (0, 2, 1, 3))


class _Block(layers.Layer):  # type: ignore[name-defined, misc]
    def __init__(self, spec: TransformerSpec, name: str, *, has_cross_attention: bool) -> None:
        super().__init__(name=name)
        self.self_attention = _Attention(spec, f"{name}_own")
        self.cross_attention = _Attention(spec, f"{name}_image") if has_cross_attention else None
        self.mlp_norm = layers.LayerNormalization(epsilon=1e-5, name=f"{name}_norm")
        self.up_proj = layers.Dense(spec.feed_forward, "relu", name=f"{name}_up")
        self.down_proj = layers.Dense(spec.width, name=f"{name}_down")
        self.dropout = layers.Dropout(spec.dropout)

    def forward(
        self,
        x: Tensor,
        *,
        memory: Tensor = None,
        past: Tensor = None,
        bias: Tensor = None,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the extended KV cache and the cross-attention weights, if any."""
        norm_output = self.self_attention.norm(x)
        present_kv = self.self_attention.project_kv(norm_output)
        if past is not None:
            present_kv = tf.concat([past, present_kv], 3)
        hidden_states, _ = self.self_attention.compute_attention(norm_output, present_kv, bias)
        x += self.dropout(hidden_states, training=training)
        attention_weights = None
        if self.cross_attention is not None:
            # Concatenate each image's captions, so that they share one copy of its keys and values.
            norm_output = self.cross_attention.norm(x)
            queries = tf.reshape(norm_output, (tf.shape(memory)[0], -1, x.shape[-1]))
            hidden_states, attention_weights = self.cross_attention.compute_attention(
                queries, memory
            )
            x += self.dropout(tf.reshape(hidden_states, tf.shape(x)), training=training)
        hidden_states = self.down_proj(self.up_proj(self.mlp_norm(x)))
        return x + self.dropout(hidden_states, training=training), present_kv, attention_weights


class _Transformer(_Decoder):
    def __init__(self, spec: TransformerSpec, manifest: Manifest) -> None:
        super().__init__(name="decoder")
        initializer = keras.initializers.RandomNormal(stddev=spec.width**-0.5)
        self.embedding_scale = math.sqrt(spec.width)
        self.feature_norm = layers.LayerNormalization(name="feature_norm")
        self.feature_projection = layers.Dense(spec.width, name="project")
        self.image_position_embedding = self.add_weight(
            (manifest.features[0], spec.width), initializer, name="cells"
        )
        self.token_embedding = self.add_weight(
            (manifest.vocabulary_size, spec.width), initializer, name="words"
        )
        self.logit_bias = self.add_weight((manifest.vocabulary_size,), "zeros", name="word_bias")
        self.position_embedding = self.add_weight(
            (manifest.max_words + 1, spec.width),
            keras.initializers.RandomNormal(stddev=0.5),
            name="positions",
        )
        self.encoder_blocks = [
            _Block(spec, f"encoder{index}", has_cross_attention=False)
            for index in range(spec.encoder_layers)
        ]
        self.blocks = [
            _Block(spec, f"block{index}", has_cross_attention=True) for index in range(spec.layers)
        ]
        self.memory_norm = layers.LayerNormalization(epsilon=1e-5, name="memory_norm")
        self.final_norm = layers.LayerNormalization(epsilon=1e-5, name="last_norm")
        self.dropout = layers.Dropout(spec.dropout)

    def encode_memory(self, features: Tensor, training: bool) -> Tensor:
        """Return each block's cross-attention keys and values, stacked on axis 1."""
        x = self.feature_projection(self.feature_norm(features)) + self.image_position_embedding
        x = self.dropout(x, training=training)
        for block in self.encoder_blocks:
            x, _, _ = block.forward(x, training=training)
        x = self.memory_norm(x)
        return tf.stack([block.cross_attention.project_kv(x) for block in self.blocks], 1)  # type: ignore[union-attr]

    def decode_sequences(self, memory: Tensor, tokens: Tensor, training: bool) -> Tensor:
        image_count, caption_count, length = tf.unstack(tf.shape(tokens))
        x = self._embed_tokens(tf.reshape(tokens, (-1, length)), tf.range(length))
        x = self.dropout(x, training=training)
        causal_bias = _MASKED_SCORE * (1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0))
        for block, block_memory in zip(self.blocks, tf.unstack(memory, axis=1), strict=True):
            x, _, _ = block.forward(x, memory=block_memory, bias=causal_bias, training=training)
        return tf.reshape(x, (image_count, caption_count, length, x.shape[-1]))

    def decode_step(
        self, tokens: Tensor, memory: Tensor, past: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = self._embed_tokens(tokens[:, None], [0] if past is None else tf.shape(past)[4:5])
        past_kv_caches = [None] * len(self.blocks) if past is None else tf.unstack(past, axis=1)
        memories = tf.unstack(memory, axis=1)
        present_kv_caches = []
        for block, block_memory, block_past in zip(
            self.blocks, memories, past_kv_caches, strict=True
        ):
            x, present_kv, attention_weights = block.forward(
                x, memory=block_memory, past=block_past, training=False
            )
            present_kv_caches.append(present_kv)
        logits = self.compute_logits(x[:, 0])
        return logits, tf.stack(present_kv_caches, 1), tf.reduce_mean(attention_weights, (1, 2))

    def compute_logits(self, x: Tensor) -> Tensor:
        x = self.final_norm(x)
        return tf.matmul(x, self.token_embedding, transpose_b=True) + self.logit_bias

    def _embed_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = tf.gather(self.token_embedding, tokens) * self.embedding_scale
        return x + tf.gather(self.position_embedding, positions)
