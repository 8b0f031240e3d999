"""A trained model on TensorFlow: its weights by name, and its three `tf.function` graphs."""

from collections.abc import Callable
from typing import Any

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.models.encoder_decoder.decoders import build_decoder
from captiond_core.inference.models.encoder_decoder.encoders import build_encoder
from captiond_core.inference.models.encoder_decoder.framework import tf
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.runner import Array, ModelFunctions


class Network:
    def __init__(self, encoder: Any, decoder: Any, manifest: Manifest) -> None:
        self.encoder = encoder
        self.decoder = decoder
        features_spec = tf.TensorSpec((None, *manifest.features), name="features")
        _, past, _, memory = decoder.prefill(tf.zeros((1, *manifest.features)))
        past_shape = [None, *past.shape[1:]]
        if past.ndim == 6:  # a transformer's KV cache, whose position axis grows
            past_shape[4] = None
        step_inputs = [
            tf.TensorSpec((None,), tf.int32, name="tokens"),
            tf.TensorSpec((None, *memory.shape[1:]), name="memory"),
            tf.TensorSpec(past_shape, name="past"),
        ]
        self.graphs = {
            "encode": build_encoder_graph(encoder),
            "begin": tf.function(decoder.prefill, input_signature=[features_spec], autograph=False),
            "step": tf.function(decoder.decode_step, input_signature=step_inputs, autograph=False),
        }

    @classmethod
    def load(cls, checkpoint: Checkpoint, manifest: Manifest) -> "Network":
        network = cls(
            build_encoder(manifest.encoder, pretrained=None), build_decoder(manifest), manifest
        )
        for name, weight in network.get_weights().items():
            weight.assign(checkpoint.load_tensor(name))
        return network

    def get_weights(self) -> dict[str, Any]:
        submodels = {"encoder": self.encoder, "decoder": self.decoder}
        return {
            f"{name}/{weight.path.removeprefix('decoder/')}": weight
            for name, submodel in submodels.items()
            for weight in submodel.weights
        }

    def get_functions(self) -> ModelFunctions:
        return ModelFunctions(
            **{name: to_numpy_function(graph) for name, graph in self.graphs.items()}
        )


def build_encoder_graph(encoder: Any) -> Any:
    pixels_spec = tf.TensorSpec(encoder.input.shape, name="pixels")
    return tf.function(
        lambda images: [encoder(images)], input_signature=[pixels_spec], autograph=False
    )


def to_numpy_function(graph: Any) -> Callable[..., list[Array]]:
    return lambda *arrays: [tensor.numpy() for tensor in graph(*arrays)]
