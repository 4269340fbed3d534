"""Conversion to ONNX, static int8 quantization, and execution in ONNX Runtime."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

from orchestrator.exports.backend import (
    DISABLE_ORT_TELEMETRY_ENV,
    ExportBackend,
    RuntimeFunction,
    count_quantization_sensitive_layers,
)
from orchestrator.exports.onnx_columns import BATCH_DIMENSION, add_column_inputs
from orchestrator.exports.pipeline import trace_module
from orchestrator.exports.samples import ExportSamples
from orchestrator.exports.signature import (
    RuntimeInputs,
    convert_table_to_columns,
    get_input_columns,
    get_input_name,
)
from orchestrator.patching import patch_environment

with patch_environment(DISABLE_ORT_TELEMETRY_ENV):
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Some builds ignore the environment variable.

_OPSET_VERSION = 20  # the first with RegexFullMatch
_LOG_SEVERITY_FATAL = 4
# The layers and the operations between them. Normalization and softmax stay in float32.
_QUANTIZED_OP_TYPES = ["Conv", "Gemm", "MatMul", "Relu", "Clip", "MaxPool", "Add"]


class OnnxBackend(ExportBackend):
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    _float32_model: onnx.ModelProto  # without column inputs and metadata

    def build_inputs(self, samples: ExportSamples) -> RuntimeInputs:
        if samples.table is None:
            return super().build_inputs(samples)
        return convert_table_to_columns(samples.table, self.preprocessing)

    def convert_float32(self, example: np.ndarray) -> bytes:
        program = torch.onnx.export(
            trace_module(self.pipeline, example, dynamic_batch=True),
            input_names=[get_input_name(self.preprocessing)],
            output_names=["probabilities"],
            dynamic_shapes=({0: BATCH_DIMENSION},),  # This only names the traced dimension.
            opset_version=_OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # Remove stack traces with local paths.
        self._float32_model = program.model_proto
        return self._serialize_model(self._float32_model)

    def quantize_int8(self, batches: list[np.ndarray]) -> bytes:
        from onnxruntime.quantization import QuantType, quantize_static

        input_name = get_input_name(self.preprocessing)
        nodes = self._float32_model.graph.node
        sensitive_count = count_quantization_sensitive_layers(list(map(_get_group_count, nodes)))
        with tempfile.TemporaryDirectory() as directory:
            float32_path, int8_path = Path(directory, "float32.onnx"), Path(directory, "int8.onnx")
            onnx.save(self._float32_model, float32_path)
            quantize_static(
                float32_path,
                int8_path,
                _CalibrationDataReader([{input_name: batch} for batch in batches]),
                op_types_to_quantize=_QUANTIZED_OP_TYPES,
                nodes_to_exclude=[node.name for node in nodes[:sensitive_count]],
                activation_type=QuantType.QUInt8,  # With QInt8, x86 fuses fewer layers.
                per_channel=True,
                reduce_range=True,  # Otherwise sums overflow on x86 CPUs without VNNI.
                # Logits with only 256 levels would give coarse and tied probabilities.
                extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
            )
            return self._serialize_model(onnx.load(int8_path))

    @contextmanager
    def open_runtime(self, content: bytes, thread_count: int) -> Iterator[RuntimeFunction]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = _LOG_SEVERITY_FATAL
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        yield lambda inputs: session.run(None, inputs)[0]

    def _serialize_model(self, base_model: onnx.ModelProto) -> bytes:
        """Return a validated copy of `base_model` with the column inputs and the metadata."""
        model = onnx.ModelProto()
        model.CopyFrom(base_model)
        if columns := get_input_columns(self.preprocessing):
            add_column_inputs(model, columns)
        onnx.helper.set_model_props(model, self.metadata)
        content: bytes = model.SerializeToString()
        onnx.checker.check_model(content)
        return content


def _get_group_count(node: onnx.NodeProto) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == "group"), 0)


class _CalibrationDataReader:
    """Implements ONNX Runtime's CalibrationDataReader protocol."""

    def __init__(self, batches: list[RuntimeInputs]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> RuntimeInputs | None:
        return next(self._batches, None)
