"""Validates composed settings as a RunSpec, with errors that name the key and the fix."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config.overrides import format_override
from orchestrator.config.settings import flatten_settings
from orchestrator.errors import ConfigError
from orchestrator.formatting import find_closest_name, format_list, suggest_name
from orchestrator.redaction import redact
from orchestrator.spec.data import FRACTION_OR_COUNT_ERROR
from orchestrator.spec.model import NAMED_TARGET
from orchestrator.spec.run import RunSpec
from orchestrator.spec.space import Params
from orchestrator.spec.target import TARGET_KEY

_PRETRAINED_IMAGE_SIZE = 224
_MAX_LISTED_KEYS = 30
# The requirement to state for each pydantic error type. The fields come from the error's context.
_REQUIREMENTS = {
    "value_error": "{error}",
    "int_type": "must be an integer",
    "float_type": "must be a number",
    "finite_number": "must be a finite number",
    "greater_than": "must be greater than {gt:,.10g}",
    "greater_than_equal": "must be greater than or equal to {ge:,.10g}",
    "less_than": "must be less than {lt:,.10g}",
    "less_than_equal": "must be less than or equal to {le:,.10g}",
    "bool_type": "must be true or false",
    "string_type": "must be a string",
    "string_too_short": "must not be empty",
    "string_too_long": "must have at most {max_length} characters",
    "string_pattern_mismatch": "must be a plain name, such as resnet18",
    "too_short": "must have {min_length} or more items",
    "too_long": "must have at most {max_length} items",
    "tuple_type": "must be a list, such as [a,b]",
    "dict_type": "must be a mapping, such as {{a:b}}",
    "model_type": "is a section: set one of the keys in it",
    "model_attributes_type": "is a section: set one of the keys in it",
}
_INTEGER_ERROR_TYPES = ("int_type", FRACTION_OR_COUNT_ERROR)


class InvalidSettingsError(ConfigError):
    """A ConfigError from validating a RunSpec.

    `integer_keys` maps each message about a value that must be an integer to that value's key.
    """

    def __init__(self, *messages: str, integer_keys: Mapping[str, str] | None = None) -> None:
        super().__init__(*messages)
        self.integer_keys = integer_keys or {}


def validate_settings(
    settings: Params, earlier_errors: list[str], known_keys: list[str]
) -> RunSpec:
    """Fill in the remaining defaults of `settings`, and return them as a RunSpec.

    Raise one ConfigError with `earlier_errors` and all new errors. `known_keys` supplies the
    suggestions for a misspelled key.
    """
    messages = earlier_errors + apply_pretrained_defaults(settings)
    try:
        spec = RunSpec.model_validate(settings)
    except ValidationError as error:
        descriptions = describe_validation_errors(error, known_keys)
        integer_keys = {
            description: _get_error_key(details)
            for description, details in zip(descriptions, error.errors(), strict=True)
            if details["type"] in _INTEGER_ERROR_TYPES
        }
        raise InvalidSettingsError(*messages, *descriptions, integer_keys=integer_keys) from None
    if messages := messages + spec.find_conflicts():
        raise ConfigError(*messages)
    return spec


def apply_pretrained_defaults(settings: dict[str, Any]) -> list[str]:
    """Fill in the null settings that depend on the model or Dataset, and return error messages."""
    model, data = settings.get("model"), settings["data"]
    if not (isinstance(model, dict) and isinstance(data, dict)):
        return []
    is_pretrained = False
    if model.get(TARGET_KEY) == NAMED_TARGET:
        if model.get("pretrained") is None:
            model["pretrained"] = "." in str(model.get("name"))  # a timm weights tag
        is_pretrained = model["pretrained"] is True
    if TARGET_KEY in data:
        return []
    dataset = data.get("dataset")
    if isinstance(dataset, dict) and data["name"] in (None, "digits"):  # digits is only the default
        data["name"] = str(dataset.get(TARGET_KEY)).rpartition(".")[2]
    data["normalize"] = data["normalize"] or ("unit" if is_pretrained or dataset else "standard")
    if is_pretrained and data["kind"] == "image_folder":
        data["image_size"] = data["image_size"] or _PRETRAINED_IMAGE_SIZE
    if is_pretrained and data["normalize"] == "standard":
        return [
            "data.normalize=standard does not apply to pretrained weights, which have their own "
            "normalization. Use data.normalize=null."
        ]
    return []


def describe_validation_errors(error: ValidationError, known_keys: list[str]) -> list[str]:
    """Return one message for each entry of `error.errors()`, in the same order."""
    return [redact(_describe_error(details, known_keys)) for details in error.errors()]


def describe_unknown_key(key: str, known_keys: list[str]) -> str:
    return f"{key} is not a setting. {_suggest_key(key, known_keys)}"


def _suggest_key(key: str, known_keys: list[str]) -> str:
    *section, leaf = key.split(".")
    # Edit distance would not match `lr` to `optim.lr`.
    if same_leaf_keys := [known for known in known_keys if known.split(".")[-1] == leaf]:
        return f"Did you mean {' or '.join(same_leaf_keys)}?"
    siblings = [known.split(".")[-1] for known in known_keys if known.split(".")[:-1] == section]
    if section and siblings:
        if sibling := find_closest_name(leaf, siblings):
            return f"Did you mean {'.'.join([*section, sibling])}?"
        return f"Choose from: {format_list(siblings, _MAX_LISTED_KEYS)}."
    if closest_key := find_closest_name(key, known_keys):
        return f"Did you mean {closest_key}?"
    return "`orchestrator config show` lists the settings."


def _describe_error(details: ErrorDetails, known_keys: list[str]) -> str:
    key, error_type, value = _get_error_key(details), details["type"], details["input"]
    context = details.get("ctx", {})
    if error_type == "extra_forbidden":
        if key == "experiment":
            return "An experiment file must begin with the line `# @package _global_`."
        if key == "cluster":
            return (
                "cluster settings apply only to `orchestrator cluster`. To train on a cluster, use "
                "`orchestrator submit`."
            )
        return describe_unknown_key(next(iter(flatten_settings({key: value}))), known_keys)
    if error_type == "missing" or (key == "model._target_" and value is None):
        return f"{key} is missing. Set it in your config file, or on the command line."
    setting = key if isinstance(value, dict) else format_override(key, value)
    if error_type == "literal_error":  # pydantic supplies the values only as "'a', 'b' or 'c'"
        allowed_values = re.findall(r"\w+", context["expected"].replace(" or ", " "))
        return f"{setting} is not allowed. {suggest_name(str(value), allowed_values)}"
    if error_type in _REQUIREMENTS:
        return f"{setting}: {_REQUIREMENTS[error_type].format_map(context)}."
    return f"{setting}: {details['msg']}."


def _get_error_key(details: ErrorDetails) -> str:
    # The location of an error inside a discriminated union includes the union's tag.
    return ".".join(str(part) for part in details["loc"] if "orchestrator." not in str(part))
