"""The model targets that may be built from an untrusted bundle, and building without downloads."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.patching import patch_attribute
from orchestrator.spec.model import BUILT_IN_TARGETS, NAMED_TARGET
from orchestrator.spec.target import TARGET_KEY, find_target_settings

# The timm and torchvision arguments that download or open a file.
_DOWNLOAD_ARGUMENT = re.compile(r"pretrained|weights|checkpoint|path|file|dir|cfg")


def find_untrusted_targets(model: dict[str, Any]) -> list[str]:
    """Return the `_target_` values in the `model` settings that may do more than build a module."""
    return [
        str(settings[TARGET_KEY])
        for settings in find_target_settings(model)
        if not _is_allowlisted(settings)
    ]


def strip_download_arguments(model: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the `model` settings that builds the network without pretrained weights."""
    model = copy.deepcopy(model)
    for settings in find_target_settings(model):
        if str(settings[TARGET_KEY]).startswith(("timm.", "torchvision.")):
            for name in list(filter(_DOWNLOAD_ARGUMENT.search, settings)):
                del settings[name]
        if settings[TARGET_KEY] == NAMED_TARGET:
            settings |= {"pretrained": False, "freeze": False}
    return model


@contextmanager
def block_downloads() -> Iterator[None]:
    """Disable Hugging Face and `torch.hub` downloads.

    This is for user code, whose arguments cannot be stripped: they may affect what it computes.
    """
    import huggingface_hub.constants
    import torch.hub

    def reject_download(url: str, *_: object, **__: object) -> None:
        raise OSError(f"{url} is not in the cache, and downloads are disabled when loading a model")

    with (
        patch_attribute(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        patch_attribute(torch.hub, "download_url_to_file", reject_download),
    ):
        yield


def _is_allowlisted(settings: dict[str, Any]) -> bool:
    target = str(settings[TARGET_KEY])
    module, _, name = target.rpartition(".")
    if target in BUILT_IN_TARGETS:
        return True
    # Positional arguments would bypass `strip_download_arguments`.
    if "_args_" in settings and module != "torch.nn":
        return False
    if module == "torch.nn":
        return name[:1].isupper()
    if module == "torchvision.models":
        import torchvision

        return name in torchvision.models.list_models(torchvision.models)
    # timm treats a name with a colon, such as "hf-hub:...", as a download source.
    return target == "timm.create_model" and ":" not in str(settings.get("model_name"))
