"""The bundle format: a trained model as JSON metadata and safetensors weights, with no pickle."""

import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import safetensors.torch
import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import nn

from orchestrator.data.manifest import Preprocessing
from orchestrator.errors import BundleError, ConfigError
from orchestrator.formatting import format_list
from orchestrator.inference.results import get_probability_columns
from orchestrator.models.allowlist import (
    block_downloads,
    find_untrusted_targets,
    strip_download_arguments,
)
from orchestrator.models.build import build_network
from orchestrator.spec.base import FrozenModel
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.local import get_home_directory
from orchestrator.usercode.importing import activate_snapshot
from orchestrator.usercode.snapshot import CodeSnapshot

FORMAT_VERSION = 1
METADATA_FILE = "bundle.json"
WEIGHTS_FILE = "weights.safetensors"
CODE_FILE = "code.zip"
MLMODEL_FILE = "MLmodel"
_JSON_KEY_SUFFIX = ":json"  # marks a state_dict entry that is stored as JSON bytes

StateDict = dict[str, torch.Tensor]


class BundleMetadata(FrozenModel):
    """The content of bundle.json. The field names are its keys."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # A model argument may be inf.
    format_version: Literal[1] = 1
    model: ModelSpec
    classes: tuple[str, ...]
    preprocessing: Preprocessing | None  # None for user-defined loaders
    metrics: dict[str, float]
    # These two identify the training data, so that `evaluate` can rebuild the test split.
    data_settings: dict[str, Any]
    data_fingerprint: str | None
    code_folder: str | None  # the directory of the user's code at training time


def serialize_bundle(
    metadata: BundleMetadata, weights: StateDict, code: CodeSnapshot | None
) -> dict[str, bytes]:
    """Return the content of each bundle file, by file name."""
    contiguous_weights = {key: tensor.contiguous() for key, tensor in weights.items()}
    files = {
        METADATA_FILE: metadata.model_dump_json(indent=2).encode(),
        WEIGHTS_FILE: safetensors.torch.save(contiguous_weights),
    }
    if metadata.preprocessing:
        files[MLMODEL_FILE] = build_mlmodel(metadata.preprocessing, metadata.classes)
    return files | ({CODE_FILE: code.archive} if code else {})


def build_mlmodel(
    preprocessing: Preprocessing,
    classes: Sequence[str],
    environment_files: dict[str, str] | None = None,
) -> bytes:
    """Return an MLmodel file, which makes a bundle an MLflow model with a signature.

    MLflow is not used: workers do not import it, and `log_model` spends seconds inferring
    requirements. The content is JSON, which MLflow's YAML parser accepts. `environment_files`
    maps each environment manager to its file name.
    """
    flavor: dict[str, object] = {
        "loader_module": "orchestrator.pyfunc",
        "python_version": platform.python_version(),
    }
    if environment_files:
        flavor["env"] = environment_files
    outputs = [{"name": "label", "type": "string"}]
    outputs += [{"name": name, "type": "double"} for name in get_probability_columns(classes)]
    signature = {
        "inputs": json.dumps(_build_input_signature(preprocessing)),
        "outputs": json.dumps(outputs),
    }
    return json.dumps({"flavors": {"python_function": flavor}, "signature": signature}).encode()


def _build_input_signature(preprocessing: Preprocessing) -> list[dict[str, Any]]:
    if preprocessing.table and preprocessing.table.columns:
        # With type "double", MLflow would reject integer columns and values with units.
        return [{"name": name, "type": "any"} for name in preprocessing.table.required_columns]
    # With uint8, MLflow would round pixels in [0, 1] to black.
    tensor_spec = {"dtype": "float32", "shape": [-1, *preprocessing.shape]}
    return [{"type": "tensor", "tensor-spec": tensor_spec}]


def copy_weights(network: nn.Module) -> StateDict:
    """Copy the state_dict of `network` to the CPU, with `get_extra_state` values as JSON bytes."""
    weights = {}
    for key, value in network.state_dict().items():
        stored_key = _strip_compile_prefix(key)
        if isinstance(value, torch.Tensor):
            weights[stored_key] = value.to("cpu", copy=True)
            continue
        try:
            encoded = bytearray(json.dumps(value).encode())
        except TypeError as error:
            raise BundleError(
                f"Cannot save {key}: {error}. Use a tensor or JSON-serializable data."
            ) from None
        weights[stored_key + _JSON_KEY_SUFFIX] = torch.frombuffer(encoded, dtype=torch.uint8)
    return weights


def load_weights(network: nn.Module, directory: Path) -> None:
    """Load the weights of the bundle in `directory` into `network`, which may be compiled."""
    network_keys = {_strip_compile_prefix(key): key for key in network.state_dict()}
    state_dict = {}
    for stored_key, tensor in safetensors.torch.load_file(directory / WEIGHTS_FILE).items():
        key = stored_key.removesuffix(_JSON_KEY_SUFFIX)
        value = tensor if key == stored_key else json.loads(tensor.numpy().tobytes())
        state_dict[network_keys.get(key, key)] = value
    network.load_state_dict(state_dict)


def _strip_compile_prefix(key: str) -> str:
    return key.replace("_orig_mod.", "")  # torch.compile inserts this prefix.


def read_bundle_metadata(directory: Path) -> BundleMetadata:
    if not (directory / METADATA_FILE).is_file():
        raise BundleError(f"{directory} is not a model bundle: it has no {METADATA_FILE}.")
    with _translate_bundle_errors(directory):
        stored = json.loads((directory / METADATA_FILE).read_bytes())
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise BundleError(
                f"{directory} was saved by a newer orchestrator (format_version={version}). "
                "Upgrade to load it."
            )
        return BundleMetadata.model_validate(stored)


def read_bundle(
    directory: Path, trust: bool = False
) -> tuple[BundleMetadata, nn.Module, CodeSnapshot | None]:
    """Return the metadata, the network in eval mode and the code snapshot in `directory`.

    Call the network only within `activate_snapshot`, because it may import more user code.
    """
    metadata = read_bundle_metadata(directory)
    with _translate_bundle_errors(directory):
        targets = find_untrusted_targets(metadata.model.model_dump())
        code = read_bundle_code(metadata, directory, targets, trust)
        model_spec = TypeAdapter(ModelSpec).validate_python(
            strip_download_arguments(metadata.model.model_dump())
        )
        shape = metadata.preprocessing and metadata.preprocessing.shape
        # Weight initialization must not advance the caller's RNG.
        with activate_snapshot(code), block_downloads(), torch.random.fork_rng(devices=[]):
            network = build_network(model_spec, shape or None, len(metadata.classes))
            load_weights(network, directory)
    return metadata, network.eval(), code


def read_bundle_code(
    metadata: BundleMetadata, directory: Path, targets: list[str], trust: bool
) -> CodeSnapshot | None:
    """Return the code snapshot needed to call `targets`, or None if `targets` is empty.

    Raise BundleError unless `trust` is true or `directory` is in runs/ of the home directory.
    """
    if not targets:
        return None
    # runs/ has only this user's runs. Bundles downloaded from a store are cached elsewhere.
    runs_directory = (get_home_directory() / "runs").resolve()
    if not trust and directory.resolve().parent.parent != runs_directory:
        raise BundleError(
            f"The model in {directory} is outside {runs_directory}, and loading it runs code: "
            f"{format_list(targets)}. If you trust its source, add --trust (in Python, trust=True)."
        )
    archive = (directory / CODE_FILE).read_bytes()
    return CodeSnapshot(Path(metadata.code_folder or directory), archive)


@contextmanager
def _translate_bundle_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise BundleError(f"Cannot build the model in {directory}. {error}") from None
    except (
        *(OSError, ValueError, KeyError, TypeError, RuntimeError),
        *(SafetensorError, BadZipFile),
    ) as error:
        cause = f"{METADATA_FILE} is invalid" if isinstance(error, ValidationError) else error
        raise BundleError(
            f"The bundle in {directory} is corrupt ({cause}). Copy it again from its source."
        ) from None
