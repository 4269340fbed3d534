"""Conversion to an ExecuTorch program for XNNPACK, int8 quantization, and execution."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import cast

import numpy as np
import torch
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS, ConstantPadConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from torch.fx import Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from orchestrator.exports.backend import (
    ExportBackend,
    RuntimeFunction,
    count_quantization_sensitive_layers,
)
from orchestrator.exports.executorch_compat import resize_thread_pool, skip_qat_batch_norm_folding
from orchestrator.exports.pipeline import trace_module
from orchestrator.exports.signature import RuntimeInputs

_CONV2D_GROUPS_ARGUMENT_INDEX = 6


class ExecuTorchBackend(ExportBackend):
    """Exports with a batch size of 1, because ExecuTorch preallocates for the largest batch."""

    runtime = f"ExecuTorch {version('executorch')}"

    def convert_float32(self, example: np.ndarray) -> bytes:
        return self._lower_module(self.pipeline, example, XnnpackPartitioner())

    def quantize_int8(self, batches: list[np.ndarray]) -> bytes:
        # Calibrate with a dynamic batch size, because a batch takes hardly longer than a sample.
        traced = trace_module(self.pipeline, batches[0], dynamic_batch=True).module()
        float_nodes = _select_float_nodes(
            [node for node in traced.graph.nodes if node.op == "call_function"]
        )
        quantizer = XNNPACKQuantizer().set_filter_function(lambda node: node not in float_nodes)
        quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True))
        observed = prepare_pt2e(traced, quantizer)
        with torch.no_grad():
            for batch in batches:
                observed(torch.from_numpy(batch))
        with skip_qat_batch_norm_folding():
            quantized = convert_pt2e(observed)
        # XNNPACK cannot load a pad between an int8 layer and float32, which a sigmoid output has.
        configs = [config for config in ALL_PARTITIONER_CONFIGS if config is not ConstantPadConfig]
        return self._lower_module(quantized, batches[0], XnnpackPartitioner(configs))

    @contextmanager
    def open_runtime(self, content: bytes, thread_count: int) -> Iterator[RuntimeFunction]:
        def run_batch(inputs: RuntimeInputs) -> np.ndarray:
            (batch,) = inputs.values()
            samples = torch.from_numpy(batch).split(1)
            return np.concatenate([forward.execute([sample])[0].numpy() for sample in samples])

        with resize_thread_pool(thread_count):
            program = Runtime.get().load_program(content)
            forward = program.load_method("forward")
            yield run_batch

    def _lower_module(
        self, module: nn.Module, example: np.ndarray, partitioner: XnnpackPartitioner
    ) -> bytes:
        edge_program = to_edge_transform_and_lower(
            trace_module(module, example, dynamic_batch=False),
            partitioner=[partitioner],
            constant_methods=self.metadata,
        )
        return bytes(edge_program.to_executorch().buffer)


def _select_float_nodes(nodes: list[Node]) -> set[Node]:
    """Return the `nodes` that stay in float32: preprocessing and quantization-sensitive layers."""
    preprocessing_nodes = {node for node in nodes if "preprocess" in _get_module_paths(node)}
    sensitive_count = count_quantization_sensitive_layers(list(map(_get_group_count, nodes)))
    return preprocessing_nodes | set(nodes[:sensitive_count])


def _get_module_paths(node: Node) -> list[str]:
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


def _get_group_count(node: Node) -> int:
    is_convolution = getattr(node.target, "overloadpacket", None) is torch.ops.aten.conv2d
    arguments = node.args[_CONV2D_GROUPS_ARGUMENT_INDEX:] if is_convolution else ()
    return cast(int, arguments[0]) if arguments else 0
