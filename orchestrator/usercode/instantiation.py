"""Calls the class or function that a `_target_` setting names.

This replaces Hydra's `instantiate` so that arguments are checked against the signature first,
errors name the setting, data sizes are injected, and workers and bundles do not need Hydra.
In each function, `key` is the dotted key of the setting, for error messages.
"""

import importlib
import inspect
import json
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.errors import ConfigError, OrchestratorError, is_out_of_memory
from orchestrator.formatting import suggest_name
from orchestrator.spec.target import TARGET_KEY
from orchestrator.usercode.calling import ConfigSection
from orchestrator.usercode.loaded_targets import LOADED_USER_TARGETS

_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def instantiate(settings: Any, key: str, sizes: Mapping[str, Any] | None = None) -> Any:
    """Call every target in `settings`, at any depth, and return the result.

    A target also receives each entry of `sizes` that it has a parameter for and no argument for.
    """
    if isinstance(settings, list):
        return [instantiate(item, f"{key}.{index}", sizes) for index, item in enumerate(settings)]
    if not isinstance(settings, dict):
        return settings
    if TARGET_KEY not in settings:
        return ConfigSection(_instantiate_values(settings, key, sizes))
    arguments = dict(settings)
    if arguments.pop("_recursive_", True):
        arguments = _instantiate_values(arguments, key, sizes)
    else:
        arguments = json.loads(json.dumps(arguments), object_hook=ConfigSection)
    name = str(arguments.pop(TARGET_KEY))
    target = resolve_target(name, key)
    positional, is_partial = arguments.pop("_args_", []), arguments.pop("_partial_", False)
    arguments.pop("_convert_", None)  # arguments are always plain lists and dicts
    if (parameters := _inspect_parameters(target)) is not None:
        parameters = parameters[len(positional) :]
        for parameter in parameters:
            if sizes and parameter.name in sizes:
                arguments.setdefault(parameter.name, sizes[parameter.name])
        _check_arguments(parameters, arguments, name, key, is_partial)
    if is_partial:
        return partial(target, *positional, **arguments)
    with wrap_user_errors(f"{key}: calling {name}"):
        return target(*positional, **arguments)


def get_parameters(target: str, key: str) -> dict[str, inspect.Parameter]:
    parameters = _inspect_parameters(resolve_target(target, key)) or ()
    return {parameter.name: parameter for parameter in parameters}


def has_parameter(target: str, key: str, name: str) -> bool:
    return name in get_parameters(target, key)


def resolve_target(name: str, key: str) -> Callable[..., Any]:
    """Import and return the class or function at the dotted path `name`."""
    if not name.startswith("orchestrator."):
        LOADED_USER_TARGETS.add(name)
    setting = f"{key}.{TARGET_KEY}={name}"
    current: Any = None
    parts = name.split(".")
    for depth, part in enumerate(parts, 1):
        if current is not None and hasattr(current, part):
            current = getattr(current, part)
        elif current is None or hasattr(current, "__path__"):
            current = _import_module(".".join(parts[:depth]), current, setting)
        else:
            raise _build_missing_attribute_error(setting, current, part)
    if not callable(current) or inspect.ismodule(current):
        raise ConfigError(f"{setting} is not a class or a function. Add the name of one.")
    target: Callable[..., Any] = current
    return target


@contextmanager
def wrap_user_errors(action: str) -> Iterator[None]:
    """Convert an exception in user code to a ConfigError that names `action` and the source line.

    Out-of-memory errors pass through unchanged.
    """
    try:
        yield
    except OrchestratorError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ConfigError(
            f"{action} raised {type(error).__name__}{_format_user_frame(error)}: {error}"
        ) from error


def _instantiate_values(
    settings: dict[str, Any], key: str, sizes: Mapping[str, Any] | None
) -> dict[str, Any]:
    return {name: instantiate(value, f"{key}.{name}", sizes) for name, value in settings.items()}


def _import_module(module: str, parent_package: Any, setting: str) -> Any:
    with wrap_user_errors(f"{setting}: importing {module}"):
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
    if parent_package is not None:
        raise _build_missing_attribute_error(setting, parent_package, module.rpartition(".")[2])
    local_modules = [path.stem for path in Path.cwd().glob("*.py")]
    hint = "Run the command from the directory that contains it."
    raise ConfigError(
        f"{setting}: there is no module {module} in {Path.cwd()} or among the installed packages. "
        + (suggest_name(module, local_modules) if local_modules else hint)
    )


def _build_missing_attribute_error(setting: str, owner: Any, name: str) -> ConfigError:
    candidates = [attribute for attribute in dir(owner) if not attribute.startswith("_")]
    for directory in getattr(owner, "__path__", ()):
        candidates += [path.stem for path in Path(directory).glob("*.py")]
    hint = suggest_name(name, candidates)
    return ConfigError(f"{setting}: {owner.__name__} has no {name}. {hint}")


def _inspect_parameters(target: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """Return the parameters of `target`, or None if it has no signature, as in C extensions."""
    try:
        # The signature of nn.Module.__init__ accepts any arguments, but the method rejects them.
        if getattr(target.__init__, "__module__", "") == "torch.nn.modules.module":
            return []
        return list(inspect.signature(target).parameters.values())
    except ValueError:
        return None


def _check_arguments(
    parameters: list[inspect.Parameter],
    arguments: dict[str, Any],
    target_name: str,
    key: str,
    is_partial: bool,
) -> None:
    """Raise ConfigError for unknown `arguments`, and for missing ones unless `is_partial`."""
    by_name = {
        parameter.name: parameter for parameter in parameters if parameter.kind in _KEYWORD_KINDS
    }
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    messages = [
        f"{key}.{name} is not an argument of {target_name}. "
        + (suggest_name(str(name), by_name) if by_name else "It takes none.")
        for name in arguments
        if name not in by_name and not accepts_any
    ]
    messages += [
        f"{target_name} needs {name}. Set {key}.{name}."
        for name, parameter in by_name.items()
        if not is_partial and parameter.default is parameter.empty and name not in arguments
    ]
    if messages:
        raise ConfigError(*messages)


def _format_user_frame(error: Exception) -> str:
    """Return " at FILE:LINE" for the innermost frame outside any library, or ""."""
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]))
    frames = traceback.extract_tb(error.__traceback__)
    frames_in_user_code = [
        frame for frame in frames if not frame.filename.startswith(("<", *libraries))
    ]
    if not frames_in_user_code:
        return ""
    frame = frames_in_user_code[-1]
    return f" at {Path(frame.filename).name}:{frame.lineno}"
