"""Parses Hydra's override grammar into plain values and sweep dimensions, and formats them back."""

import json
import re
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from hydra.errors import HydraException

from orchestrator.config.catalog import ConfigCatalog
from orchestrator.config.hydra_compat import (
    Glob,
    IntervalSweep,
    Override,
    OverridesParser,
    Quote,
    QuotedString,
)
from orchestrator.redaction import redact
from orchestrator.spec.run import MAX_TRIALS
from orchestrator.spec.space import ChoiceDimension, IntervalDimension, Params, SearchSpace

# Keys whose values need no quotes. Paths, column names and URIs often contain characters that
# Hydra's grammar rejects.
_STRING_KEY = re.compile(
    r"\+{0,2}(name|data\.(\w+_)?path|data\.target|data\.download\.url|tracking\.(uri|experiment)"
    r"|checkpoint\.path)"
)
_UNQUOTED_STRING = re.compile(
    r"(?!(true|false|null|nan|inf)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE
)


@dataclass
class ParsedOverrides:
    fixed: Params = field(default_factory=dict)
    swept: SearchSpace = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def parse_overrides(texts: list[str], catalog: ConfigCatalog) -> ParsedOverrides:
    """Parse `texts`, collecting errors instead of raising them. `catalog` expands `glob(...)`.

    The last override of a key wins. `+key` is the same as `key`, and `~key` sets null.
    """
    overrides = ParsedOverrides()
    parser = OverridesParser.create()
    for text in texts:
        try:
            key, value = _parse_override(text, parser, catalog)
        except ValueError as error:
            overrides.errors.append(redact(f"{text}: {error}"))
            continue
        overrides.fixed.pop(key, None)
        overrides.swept.pop(key, None)
        is_swept = isinstance(value, ChoiceDimension | IntervalDimension)
        (overrides.swept if is_swept else overrides.fixed)[key] = value
    return overrides


def format_override(key: str, value: Any) -> str:
    return f"{key}={format_value(value)}"


def format_dimension(dimension: ChoiceDimension | IntervalDimension) -> str:
    if isinstance(dimension, ChoiceDimension):
        return f"choice({','.join(map(format_value, dimension.values))})"
    text = f"interval({dimension.low:g},{dimension.high:g})"
    text = f"int({text})" if isinstance(dimension.low, int) else text
    return f"tag(log,{text})" if dimension.log else text


def format_value(value: Any) -> str:
    """Return the text that Hydra's grammar parses as `value`."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{format_value(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return repr(value) if isinstance(value, float) else json.dumps(value)
    if _UNQUOTED_STRING.fullmatch(value):
        return value
    return QuotedString(value, Quote.double).with_quotes()


def format_short_value(value: Any) -> str:
    """Format `value` for display, with a float rounded to four significant digits."""
    return f"{value:.4g}" if isinstance(value, float) else format_value(value)


def _parse_override(text: str, parser: OverridesParser, catalog: ConfigCatalog) -> tuple[str, Any]:
    key, equals, raw_value = text.partition("=")
    if not equals and not key.startswith("~"):
        raise ValueError("write a setting as key=value, with no spaces around the =.")
    is_string_key = _STRING_KEY.fullmatch(key) is not None
    try:
        override = parser.parse_override(text)
    except HydraException as error:
        if is_string_key:
            return key.lstrip("+"), raw_value
        raise ValueError(
            f"Hydra cannot parse this ({str(error).splitlines()[0]}). "
            "Quote strings that contain special characters, as in \"key=['a (1)',b]\"."
        ) from None
    key = override.key_or_group
    if override.is_delete():
        return key, None
    if override.is_sweep_override():
        return key, _build_dimension(override, list(catalog.get(key, ())))
    value = override.value()
    return key, raw_value if is_string_key and not isinstance(value, str | None) else value


def _build_dimension(
    override: Override, group_options: list[str]
) -> ChoiceDimension | IntervalDimension:
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        return _build_interval(sweep)
    if getattr(sweep, "tags", None):
        raise ValueError("a tag applies only to an interval, as in tag(log,interval(1e-4,1e-1)).")
    if isinstance(sweep, Glob):
        values = sweep.filter(group_options)
    else:
        try:
            values = list(islice(override.sweep_iterator(_unquote_strings), MAX_TRIALS + 1))
        except HydraException as error:
            raise ValueError(str(error)) from None
    if not 0 < len(values) <= MAX_TRIALS:
        raise ValueError(f"a swept key must have from 1 to {MAX_TRIALS:,} values.")
    return ChoiceDimension(tuple(values), ordered=override.is_range_sweep())


def _build_interval(sweep: IntervalSweep) -> IntervalDimension:
    assert sweep.start is not None
    assert sweep.end is not None
    if sweep.tags - {"log"}:
        raise ValueError("the only tag is log.")
    if not sweep.start < sweep.end:
        raise ValueError("an interval's lower bound must be less than its upper bound.")
    if sweep.tags and sweep.start <= 0:
        raise ValueError("a log interval must start above 0.")
    return IntervalDimension(sweep.start, sweep.end, log=bool(sweep.tags))


def _unquote_strings(value: Any) -> Any:
    """Replace each QuotedString in the parsed `value` with a str."""
    if isinstance(value, list):
        return [_unquote_strings(item) for item in value]
    if isinstance(value, dict):
        return {key: _unquote_strings(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
