"""Detection and masking of credentials in URLs, settings and source code."""

import re
from functools import lru_cache
from typing import Any

MASK = "***"
# Match greedily up to the last @, because passwords often contain an unescaped @ or /.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)[^\s]*|[^\s/]+)@")
_SECRET_QUERY = re.compile(
    r"([?&;][\w.-]{0,40}(?:token|pass|pwd|secret|key|sig|credential)[\w.-]{0,40}=)[^&;\s'\"]+",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"(password|passwd|secret|(api|access|secret|private)[_-]?key"
    r"|(hf|hub|api|auth|access|session|bearer)[_-]?token)$",
    re.IGNORECASE,
)
# Models have arguments such as pad_token, so these names are secret only with a random value.
_AMBIGUOUS_NAME = re.compile(r"(token|key)$", re.IGNORECASE)
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w/+=.-]{16,}")
_OVERRIDE = re.compile(r"\b(\w{1,80})=(\"[^\"]*\"|'[^']*'|[^\s&;]+)")
_QUOTED_ASSIGNMENT = re.compile(
    r"\b([\w-]{1,80})[\"']?\]?(?:: ?str)?[ \t]*[=:][ \t]*[\"']([^\s\"'{$]{6,})[\"']"
)
_UNQUOTED_ASSIGNMENT = re.compile(
    r"(?m)\b([\w-]{1,80})[ \t]*[=:][ \t]*([^\s\"'{$?]{6,})[ \t]*(?:#.*)?\r?$"
)
_KNOWN_SECRET_FORMAT = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY|://[\w.-]+:[^\s/@{$]+@"
    r"|\b(?:AKIA[0-9A-Z]{16}|(?:hf|ghp)_[A-Za-z0-9]{30,}|sk-[\w-]{20,})"
)


@lru_cache(maxsize=4096)  # The trials of a sweep share nearly all their setting names.
def _classify_name(name: str) -> tuple[bool, bool]:
    """Return whether `name` always names a secret, and whether it may."""
    is_ambiguous = not name.startswith("orchestrator.") and bool(_AMBIGUOUS_NAME.search(name))
    return bool(_SECRET_NAME.search(name)), is_ambiguous


def redact(text: str) -> str:
    """Mask the credentials in URLs and in KEY=VALUE pairs within `text`."""
    with_masked_urls = _SECRET_QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(f"{MASK}@", text))
    return _OVERRIDE.sub(
        lambda match: f"{match[1]}={MASK}" if _is_secret(*match.groups()) else match[0],
        with_masked_urls,
    )


def redact_tree(tree: Any) -> Any:
    """Return a copy of the JSON-like `tree`, with secret values masked and strings redacted."""
    if isinstance(tree, dict):
        return {
            key: MASK if _is_secret(str(key), value) else redact_tree(value)
            for key, value in tree.items()
        }
    if isinstance(tree, list | tuple):
        return [redact_tree(value) for value in tree]
    return redact(tree) if isinstance(tree, str) else tree


def contains_secret(text: str, is_code: bool) -> bool:
    """Return True if `text` contains a key or password. If `is_code`, ignore unquoted values."""
    pairs = _QUOTED_ASSIGNMENT.findall(text)
    pairs += [] if is_code else _UNQUOTED_ASSIGNMENT.findall(text)
    return bool(_KNOWN_SECRET_FORMAT.search(text)) or any(_is_secret(*pair) for pair in pairs)


def _is_secret(name: str, value: object) -> bool:
    if type(value) not in (str, int):
        return False
    is_certain, is_possible = _classify_name(name)
    return is_certain or (is_possible and bool(_RANDOM_VALUE.fullmatch(str(value))))
