"""Preprocessing, network and softmax as one module, and its tracing with `torch.export`."""

import io
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager, redirect_stderr
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from orchestrator.data.batches import Normalizer
from orchestrator.data.manifest import Preprocessing
from orchestrator.data.tables.encoding import DAYS_PER_YEAR, MAX_Z_SCORE
from orchestrator.data.tables.schema import CategoryColumn, ColumnEncoding, DateColumn
from orchestrator.data.tables.type_inference import MAX_MAGNITUDE
from orchestrator.exports.signature import (
    INPUT_PIXEL_MAX,
    SECONDS_PER_DAY,
    UNSEEN_CATEGORY,
    get_input_columns,
)

_FeatureTransform = Callable[..., Tensor]


class InferencePipeline(nn.Module):
    """The module that is exported. It maps raw inputs to class probabilities."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        columns = get_input_columns(preprocessing)
        self.preprocess = _TableEncoder(columns) if columns else _InputNormalizer(preprocessing)
        # Each runtime chooses a memory format, and ExecuTorch would require channels_last inputs.
        self.network = network.to(memory_format=torch.contiguous_format)
        self.eval()

    def forward(self, raw: Tensor) -> Tensor:
        logits: Tensor = self.network(self.preprocess(raw))
        return logits.softmax(1)


def trace_module(module: nn.Module, batch: np.ndarray, dynamic_batch: bool) -> ExportedProgram:
    """Trace `module` on the first sample of `batch`. Without `dynamic_batch`, the size is 1."""
    # torch.export specializes dimensions of size 1, so a dynamic batch needs two samples.
    example = (torch.from_numpy(batch[[0] * (1 + dynamic_batch)]),)
    shapes = ({0: Dim.DYNAMIC},) if dynamic_batch else None
    # A failed trace prints its graph to stderr.
    with redirect_stderr(io.StringIO()), _shadow_builtin_len(module):
        return torch.export.export(module, example, dynamic_shapes=shapes, strict=False)


@contextmanager
def _shadow_builtin_len(network: nn.Module) -> Iterator[None]:
    """Make `len(tensor)` symbolic in the Python modules that define the layers of `network`.

    The builtin must return an int, which would specialize the batch size. `torch.fx.wrap` shadows
    it in the same way, but has no effect on `torch.export`.
    """

    def symbolic_len(value: Sized) -> int:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    module_names = {cls.__module__ for layer in network.modules() for cls in type(layer).__mro__}
    namespaces = [
        vars(sys.modules[name])
        for name in module_names & sys.modules.keys()
        if name.partition(".")[0] not in ("builtins", "torch")
        and "len" not in vars(sys.modules[name])
    ]
    for namespace in namespaces:
        namespace["len"] = symbolic_len
    try:
        yield
    finally:
        for namespace in namespaces:
            namespace.pop("len", None)


class _InputNormalizer(nn.Module):
    """Standardizes features, or pixels from 0 to INPUT_PIXEL_MAX."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        normalizer = Normalizer(preprocessing, torch.device("cpu"))
        scale = INPUT_PIXEL_MAX / (preprocessing.pixel_max or INPUT_PIXEL_MAX)
        self.register_buffer("mean", normalizer.mean * scale)
        self.register_buffer("std", normalizer.std * scale)

    def forward(self, raw: Tensor) -> Tensor:
        return (raw - self.mean) / self.std


class _EncodedFeature(NamedTuple):
    """One network input feature: `transform(columns[:, column_index], *constants)`."""

    column_index: int
    transform: _FeatureTransform
    constants: tuple[float, ...]


class _TableEncoder(nn.Module):
    """The encoding of `data.tables.encoding` as tensor operations that both formats support.

    The input has one float64 per column: a number, a Unix time or a category index. Features with
    the same transform are computed together, so the graph size is independent of the column count.
    The parity check of each export compares the two implementations.
    """

    order: Tensor

    def __init__(self, columns: Sequence[ColumnEncoding]) -> None:
        super().__init__()
        features = [
            _EncodedFeature(column_index, transform, constants)
            for column_index, column in enumerate(columns)
            for transform, constants in _iter_column_transforms(column)
        ]
        indices_by_transform: dict[_FeatureTransform, list[int]] = defaultdict(list)
        for index, feature in enumerate(features):
            indices_by_transform[feature.transform].append(index)
        self.groups = nn.ModuleList(
            _FeatureGroup([features[index] for index in indices])
            for indices in indices_by_transform.values()
        )
        grouped_order = [index for indices in indices_by_transform.values() for index in indices]
        self.register_buffer("order", torch.tensor(grouped_order).argsort())

    def forward(self, columns: Tensor) -> Tensor:
        return torch.cat([group(columns) for group in self.groups], 1).index_select(1, self.order)


class _FeatureGroup(nn.Module):
    """Computes features that share one transform."""

    column_indices: Tensor

    def __init__(self, features: Sequence[_EncodedFeature]) -> None:
        super().__init__()
        self.transform = features[0].transform
        column_indices = [feature.column_index for feature in features]
        self.register_buffer("column_indices", torch.tensor(column_indices))
        self.constants = nn.ParameterList(
            torch.tensor(values, dtype=torch.float64)
            for values in zip(*(feature.constants for feature in features), strict=True)
        ).requires_grad_(False)

    def forward(self, columns: Tensor) -> Tensor:
        return self.transform(columns.index_select(1, self.column_indices), *self.constants).float()


def _iter_column_transforms(
    column: ColumnEncoding,
) -> Iterator[tuple[_FeatureTransform, tuple[float, ...]]]:
    """Yield the transform and the constants of each feature of `column`, in order."""
    if isinstance(column, CategoryColumn):
        count = len(column.values)
        missing_index = column.values.index("") if "" in column.values else UNSEEN_CATEGORY
        for offset in range(column.width):
            binary = (2 ** (offset + 1), 2**offset, math.inf)
            one_hot = (count + 1, offset + 1, offset + 2)
            yield _encode_category, (missing_index, count, *(binary if column.binary else one_hot))
        return
    unit = SECONDS_PER_DAY if isinstance(column, DateColumn) else 1
    mean, std = column.scale.mean * unit, column.scale.std * unit
    lower_bound = max(mean - MAX_Z_SCORE * std, -MAX_MAGNITUDE)
    upper_bound = min(mean + MAX_Z_SCORE * std, MAX_MAGNITUDE)
    yield _standardize, (lower_bound, upper_bound, mean, std)
    if isinstance(column, DateColumn):
        for period_days in [DAYS_PER_YEAR, 7] + [1] * column.has_time:
            period = period_days * SECONDS_PER_DAY
            for phase in (0, math.pi / 2):
                yield _encode_cyclic, (period, math.tau / period, phase)
    if column.missing_fraction:
        yield _is_missing, ()


def _is_missing(values: Tensor) -> Tensor:
    return torch.logical_not(values.abs() < math.inf)


def _standardize(
    values: Tensor, lower_bound: Tensor, upper_bound: Tensor, mean: Tensor, std: Tensor
) -> Tensor:
    imputed = torch.where(_is_missing(values), mean, values)
    return (imputed.maximum(lower_bound).minimum(upper_bound) - mean) / std


def _encode_cyclic(seconds: Tensor, period: Tensor, frequency: Tensor, phase: Tensor) -> Tensor:
    angle = seconds.fmod(period) * frequency + phase
    return torch.where(_is_missing(seconds), 0, angle).float().sin()


def _encode_category(
    indices: Tensor,
    missing_index: Tensor,
    count: Tensor,
    modulus: Tensor,
    low: Tensor,
    high: Tensor,
) -> Tensor:
    """Test `low <= (indices + 1) % modulus < high`, which expresses a one-hot element or a bit."""
    indices = torch.where(_is_missing(indices), missing_index, indices)
    remainder = (indices + 1).fmod(modulus)
    return (indices < count).logical_and(remainder >= low).logical_and(remainder < high)
