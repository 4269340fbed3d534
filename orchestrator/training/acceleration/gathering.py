"""Builds the batch that `default_collate` would, with one indexing operation for each tensor."""

import dis
import inspect
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, default_collate

_GET_ATTRIBUTE = vars(object)["__getattribute__"]
# A function with only these opcodes has no call, branch, global or non-local assignment, so one
# symbolic execution describes it for every index. The list covers Python 3.12 to 3.15.
_PURE_OPCODE_PREFIXES = (
    *("RESUME", "NOP", "LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_ATTR", "SWAP"),
    *("BINARY_SUBSCR", "BINARY_OP", "UNPACK_SEQUENCE", "RETURN_VALUE"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"),
)
_SYMBOLIC_INDEX = object()


class _UnsupportedError(Exception):
    """The dataset or the indices need per-sample fetching."""


def supports_gathering(dataset: Any) -> bool:
    """Return True if gathering from `dataset` gives exactly the collated samples."""
    try:
        if not all(supports_gathering(child) for child in _get_children(dataset) if len(child)):
            return False
        indices = [0, len(dataset) - 1]
        # Gathering comes first: it raises before any `__getitem__` with side effects is called.
        gathered = _gather(dataset, np.array(indices))
        # The memory layout matters too, because it selects the convolution kernels.
        return bool(_get_layout(gathered) == _get_layout(_collate_samples(dataset, indices)))
    except (_UnsupportedError, LookupError, RuntimeError, TypeError, ValueError):
        return False


def fetch_batch(dataset: Any, indices: Any) -> Any:
    """Return the batch at `indices`, falling back to per-sample fetching where that is needed."""
    try:
        return _gather(dataset, _to_index_array(indices))
    except (_UnsupportedError, IndexError):
        return _collate_samples(dataset, indices)


def _get_children(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, StackDataset | ConcatDataset):
        children = dataset.datasets
        return list(children.values() if isinstance(children, dict) else children)
    return []


def _collate_samples(dataset: Any, indices: Any) -> Any:
    if getitems := getattr(dataset, "__getitems__", None):
        return default_collate(getitems(indices))
    return default_collate([dataset[index] for index in indices])


def _gather(dataset: Any, indices: np.ndarray) -> Any:
    """Gather the batch at `indices`. Attributes are read each time, as a hook may replace them."""
    if isinstance(dataset, torch.Tensor | np.ndarray):
        return _select_rows(dataset, indices)
    if _inherits_indexing(dataset, Subset):
        return _gather(dataset.dataset, _map_indices(dataset.indices, indices))
    if _inherits_indexing(dataset, TensorDataset):
        return [_select_rows(tensor, indices) for tensor in dataset.tensors]
    if _inherits_indexing(dataset, StackDataset):
        if isinstance(dataset.datasets, dict):
            return {key: _gather(child, indices) for key, child in dataset.datasets.items()}
        return [_gather(child, indices) for child in dataset.datasets]
    if _inherits_indexing(dataset, ConcatDataset):
        return _gather_concatenated(dataset, indices)
    sample = _trace_getitem(inspect.getattr_static(type(dataset), "__getitem__", None))
    has_plain_attributes = (
        inspect.getattr_static(type(dataset), "__getattribute__") is _GET_ATTRIBUTE
    )
    if sample is None or hasattr(dataset, "__getitems__") or not has_plain_attributes:
        raise _UnsupportedError
    return _gather_attributes(dataset, sample, indices)


def _inherits_indexing(dataset: Any, base: Any) -> bool:
    return (
        isinstance(dataset, base)
        and type(dataset).__getitem__ is base.__getitem__
        and getattr(getattr(dataset, "__getitems__", None), "__func__", None)
        is getattr(base, "__getitems__", None)
    )


def _gather_attributes(dataset: Any, sample: Any, indices: np.ndarray) -> Any:
    if isinstance(sample, list):
        return [_gather_attributes(dataset, item, indices) for item in sample]
    if isinstance(sample, dict):
        return {key: _gather_attributes(dataset, item, indices) for key, item in sample.items()}
    # For a property this gives the descriptor, which is rejected without being called.
    return _select_rows(inspect.getattr_static(dataset, sample, None), indices)


def _gather_concatenated(dataset: ConcatDataset[Any], indices: np.ndarray) -> Any:
    child_indices = np.searchsorted(dataset.cumulative_sizes, indices, side="right")
    offsets = [0, *dataset.cumulative_sizes]
    batches = [
        _gather(dataset.datasets[child], indices[child_indices == child] - offsets[child])
        for child in np.unique(child_indices)
    ]
    return _merge_batches(batches, np.argsort(np.argsort(child_indices, kind="stable")))


def _merge_batches(batches: list[Any], order: np.ndarray) -> Any:
    first = batches[0]
    if any(_get_layout(batch) != _get_layout(first) for batch in batches[1:]):
        raise _UnsupportedError
    if isinstance(first, list):
        return [_merge_batches(list(items), order) for items in zip(*batches, strict=True)]
    if isinstance(first, dict):
        return {key: _merge_batches([batch[key] for batch in batches], order) for key in first}
    return _select_rows(torch.cat(batches), order)


def _select_rows(column: Any, indices: np.ndarray) -> torch.Tensor:
    if type(column) is torch.Tensor and column.layout == torch.strided and not column.requires_grad:
        return column.index_select(0, torch.from_numpy(indices).to(column.device))
    if type(column) in (np.ndarray, np.memmap) and column.dtype.kind in "biuf":
        return torch.from_numpy(np.ascontiguousarray(column[indices]))
    raise _UnsupportedError


def _map_indices(subset_indices: Any, indices: np.ndarray) -> np.ndarray:
    if isinstance(subset_indices, torch.Tensor | np.ndarray):
        return _to_index_array(subset_indices[indices].tolist())
    if type(subset_indices) not in (list, tuple, range):
        raise _UnsupportedError
    return _to_index_array([subset_indices[index] for index in indices.tolist()])


def _to_index_array(indices: Any) -> np.ndarray:
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError):
        raise _UnsupportedError from None
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size or array.min() < 0:
        raise _UnsupportedError
    return array.astype(np.int64)


def _get_layout(batch: Any) -> Any:
    """Describe everything about `batch` except its values and its number of samples."""
    if isinstance(batch, list):
        return [_get_layout(item) for item in batch]
    if isinstance(batch, dict):
        return tuple((key, _get_layout(item)) for key, item in batch.items())
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.device, batch.shape[1:], batch.stride()
    raise _UnsupportedError


class _SymbolicDataset:
    def __getattribute__(self, name: str) -> "_SymbolicAttribute":
        return _SymbolicAttribute(name)


@dataclass
class _SymbolicAttribute:
    attribute_name: str

    def __getitem__(self, index: object) -> "_SymbolicRow":
        if index is not _SYMBOLIC_INDEX:
            raise TypeError("The attribute is indexed by something other than the sample index.")
        return _SymbolicRow(self.attribute_name)


@dataclass
class _SymbolicRow:
    attribute_name: str


@lru_cache(maxsize=64)
def _trace_getitem(function: object) -> Any:
    """Return the sample that `function` builds, with an attribute name in place of each row.

    Return None unless `function` only indexes attributes and puts the rows in containers, as in
    `return self.x[i], self.y[i]`.
    """
    if not isinstance(function, FunctionType) or not all(
        instruction.opname.startswith(_PURE_OPCODE_PREFIXES)
        for instruction in dis.get_instructions(function)
    ):
        return None
    try:
        return _replace_rows_with_names(function(_SymbolicDataset(), _SYMBOLIC_INDEX))
    except (TypeError, AttributeError, ValueError, LookupError):
        return None


def _replace_rows_with_names(sample: object) -> Any:
    if isinstance(sample, _SymbolicRow):
        return sample.attribute_name
    if isinstance(sample, tuple | list):
        return [_replace_rows_with_names(item) for item in sample]
    if isinstance(sample, dict) and all(isinstance(key, str | int) for key in sample):
        return {key: _replace_rows_with_names(item) for key, item in sample.items()}
    raise TypeError("The sample contains a value that is not a row of an attribute.")
