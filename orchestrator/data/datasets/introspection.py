"""Introspection of a Dataset: the arrays, files, code and random number generators it uses."""

import hashlib
import os
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from orchestrator.data.files import get_file_signature

_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MAX_PATH_LENGTH = 4096
# A directory with more files than this contains unrelated data, and is too slow to list.
_MAX_FILES_PER_SAMPLE, _MAX_EXTRA_FILES = 10, 1000


class RandomSources:
    """The global generators of PyTorch, NumPy and Python, and those of a Dataset."""

    def __init__(self, dataset_generators: Sequence[Any] = ()) -> None:
        self._generators: list[Any] = [torch.default_generator, np.random, random]
        self._generators += dataset_generators

    def set_seed(self, seed: int) -> None:
        for index, generator in enumerate(self._generators):
            # Equal seeds would correlate two generators of the same type.
            generator_seed = (seed + index * 0x9E3779B9) % 2**32
            if isinstance(generator, torch.Generator):
                generator.manual_seed(generator_seed)
            elif isinstance(generator, np.random.Generator):
                bit_generator = generator.bit_generator
                bit_generator.state = type(bit_generator)(generator_seed).state
            else:
                generator.seed(generator_seed)

    def serialize_state(self) -> list[bytes]:
        """Return a value that changes whenever any generator is drawn from."""
        states = map(_get_state, self._generators)
        return [pickle.dumps(s.numpy() if isinstance(s, torch.Tensor) else s) for s in states]

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Restore the state of every generator on exit."""
        states = [_get_state(generator) for generator in self._generators]
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _set_state(generator, state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


class DatasetContents(pickle.Pickler):
    """The objects that `datasets` refers to, found by pickling it into a hash."""

    def __init__(self, datasets: object) -> None:
        self._digest = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._digest.update))
        self._arrays: dict[int, Any] = {}
        self._generators: dict[int, Any] = {}
        self._strings: set[str] = set()
        self._module_names: set[str] = set()
        try:
            self.dump(datasets)
            self._is_complete = True
        except Exception:  # from any object's `__reduce__`, such as that of an open file
            self._is_complete = False

    @property
    def generators(self) -> list[Any]:
        return list(self._generators.values())

    @property
    def is_fork_safe(self) -> bool:
        """Whether the datasets certainly hold no open file, connection or GPU memory."""
        return self._is_complete and all(str(a.device) == "cpu" for a in self._arrays.values())

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str | PurePath):
            self._strings.add(str(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OUST":
            return value.tolist()
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._arrays[id(value)] = value
            return repr((value.dtype, value.shape))
        elif isinstance(value, _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
            self._generators[id(value)] = value
            return "generator"
        elif isinstance(value, ModuleType):
            self._module_names.add(value.__name__)
            return value.__name__
        elif isinstance(value, type | FunctionType):
            self._module_names.add(value.__module__)
            is_local = "<locals>" in value.__qualname__
            cells = (is_local and getattr(value, "__closure__", None)) or ()
            return value.__qualname__, [cell.cell_contents for cell in cells]
        return None

    def compute_signature(self, sample_count: int, value_count: int) -> str | None:
        """Return a hash that changes with the samples, without reading them.

        Return None unless there is a file for each of `sample_count` samples, or the arrays have
        `value_count` values. Otherwise the samples come from a source that cannot be monitored.
        """
        max_file_count = _MAX_FILES_PER_SAMPLE * sample_count + _MAX_EXTRA_FILES
        files = list(islice(self._iter_files(), max_file_count))
        if not self._is_complete or len(files) == max_file_count:
            return None
        try:
            arrays = [_to_contiguous_array(array) for array in self._arrays.values()]
        except (TypeError, RuntimeError):  # a sparse or quantized tensor
            return None
        if len(set(files)) < sample_count and sum(array.size for array in arrays) < value_count:
            return None
        digest = self._digest.copy()
        for array in arrays:
            digest.update(array.reshape(-1).view(np.uint8).data)
        modules = (sys.modules.get(name) for name in self._module_names)
        sources = {file for module in modules if (file := getattr(module, "__file__", None))}
        for file in sorted({*files, *sources}):
            digest.update(repr((file, get_file_signature(file))).encode())
        return digest.hexdigest()

    def _iter_files(self) -> Iterator[str]:
        for text in self._strings:
            if not 0 < len(text) < _MAX_PATH_LENGTH:
                continue
            if os.path.isfile(text):  # noqa: PTH113 - a Path for each of a million files is slow
                yield os.path.abspath(text)  # noqa: PTH100
            elif os.path.isdir(text):  # noqa: PTH112
                for parent, children, names in Path(text).absolute().walk(follow_symlinks=True):
                    children[:] = [name for name in children if not name.startswith((".", "__"))]
                    yield from (f"{parent}/{name}" for name in names)


def _to_contiguous_array(array: np.ndarray | torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(array.numpy(force=True) if torch.is_tensor(array) else array)
