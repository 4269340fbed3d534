"""The interface that each export format implements, and their shared quantization rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from orchestrator.data.batches import get_default_evaluation_batch_size
from orchestrator.exports.pipeline import InferencePipeline
from orchestrator.exports.samples import ExportSamples
from orchestrator.exports.signature import RuntimeInputs, build_export_metadata, get_input_name
from orchestrator.inference.model import Model

# ONNX Runtime reads this when it initializes. Otherwise it sends telemetry and stores a device ID.
DISABLE_ORT_TELEMETRY_ENV = {"ORT_DISABLE_TELEMETRY": "1"}
_SENSITIVE_DEPTHWISE_COUNT = 3

RuntimeFunction = Callable[[RuntimeInputs], np.ndarray]  # maps a batch to its probabilities


class ExportBackend(ABC):
    """Converts a model to one file format, quantizes it, and runs it in that format's runtime."""

    runtime: str  # the runtime's name and version

    def __init__(self, model: Model) -> None:
        self.preprocessing = model.preprocessing
        self.pipeline = InferencePipeline(model.network, model.preprocessing)
        self.metadata = build_export_metadata(model.classes, model.preprocessing)
        self.batch_size = get_default_evaluation_batch_size(model.preprocessing.shape)

    def build_inputs(self, samples: ExportSamples) -> RuntimeInputs:
        """Return `samples` in the form that the exported file takes."""
        return {get_input_name(self.preprocessing): samples.to_pipeline_input(self.preprocessing)}

    @abstractmethod
    def convert_float32(self, example: np.ndarray) -> bytes:
        """Return the float32 file, traced on the pipeline input `example`."""

    @abstractmethod
    def quantize_int8(self, batches: list[np.ndarray]) -> bytes:
        """Return the int8 file, calibrated on `batches`. Call `convert_float32` first."""

    @abstractmethod
    def open_runtime(
        self, content: bytes, thread_count: int
    ) -> AbstractContextManager[RuntimeFunction]:
        """Load the file `content` in the runtime, with `thread_count` intra-op threads."""


def count_quantization_sensitive_layers(group_counts: Sequence[int]) -> int:
    """Return how many leading graph nodes must stay in float32.

    `group_counts` has each node's number of convolution groups, or 0 for other operations. Around
    a MobileNet's first depthwise convolutions, the channel ranges differ too much to share one
    scale. Those layers have under 1% of the weights but cause most of the int8 accuracy loss.
    """
    depthwise_indices = [index for index, count in enumerate(group_counts) if count > 1]
    if len(depthwise_indices) <= _SENSITIVE_DEPTHWISE_COUNT:
        return 0
    return depthwise_indices[_SENSITIVE_DEPTHWISE_COUNT - 1] + 1
