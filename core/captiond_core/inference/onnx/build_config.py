"""The settings with which ONNX graphs are built and run on a class of CPU."""

from dataclasses import dataclass
from typing import Self

from captiond_core.inference.devices.cpu import CpuClass, detect_cpu_class

# Increment this with any change that affects captions: it keys the graph and result caches.
BUILD_VERSION = 5


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    cpu: CpuClass
    int8: bool = True

    @classmethod
    def from_host_cpu(cls, *, int8: bool = True) -> Self:
        return cls(cpu=detect_cpu_class(), int8=int8)

    @property
    def name(self) -> str:
        return f"{'int8' if self.int8 else 'fp32'}-v{BUILD_VERSION}-{self.cpu}"

    @property
    def uses_openvino(self) -> bool:
        """Whether the vision tower runs on OpenVINO, which is faster only with bfloat16."""
        return self.int8 and self.cpu is CpuClass.X86_BF16

    @property
    def max_quantized_weight(self) -> int:
        """Without VNNI, pairs of products accumulate in int16, which 8-bit weights overflow."""
        return 63 if self.cpu is CpuClass.X86 else 127
