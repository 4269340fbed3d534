"""Shell completion. Typer's built-in one splits words at `=`, and adds a space after `key=`."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from orchestrator.errors import OrchestratorError

app = typer.Typer()
_MAX_RUN_IDS = 20
# The required settings, without which the cluster keys cannot be resolved.
_CLUSTER_OVERRIDES = ["cluster=aws", "cluster.name=any", "cluster.budget_usd=1"]
_SHELL_SCRIPTS = {
    "bash": """\
_orchestrator() {
    local line=${COMP_LINE:0:COMP_POINT} word
    COMPREPLY=()
    while IFS= read -r word; do
        [[ $word == *= ]] || word+=" "
        [[ $COMP_WORDBREAKS == *=* && ${line##* } == *=* ]] && word=${word#*=}
        COMPREPLY+=("$word")
    done < <("$1" complete -- "$line" 2>/dev/null)
}
complete -o nospace -o default -F _orchestrator orchestrator""",
    "zsh": """\
_orchestrator() {
    local -a matches=(${(f)"$(${words[1]} complete -- "${words[1,CURRENT]}" 2>/dev/null)"})
    compadd -Q -S '' -- ${(M)matches:#*=}
    compadd -Q -- ${matches:#*=}
    (( $#matches )) || { compset -P '*='; _files }
}
compdef _orchestrator orchestrator""",
    "fish": """\
complete -c orchestrator -a '(orchestrator complete -- (commandline -cp) 2>/dev/null)'""",
}


@app.command()
def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="bash|zsh|fish")],
) -> None:
    """Print a shell completion script for commands, settings and ids.

    In ~/.bashrc: eval "$(orchestrator completion bash)"
    """
    print(_SHELL_SCRIPTS[shell])


@app.command(hidden=True)
def complete(context: typer.Context, line: Annotated[str, typer.Argument()]) -> None:
    """Print the completions of the last word of `line`, except those with shell metacharacters."""
    with suppress(ValueError):  # `line` has an unclosed quote.
        _, *words, last_word = shlex.split(line + "_")  # The suffix preserves an empty last word.
        prefix = last_word[:-1]
        for word in sorted(set(_find_candidates(context.find_root().command, words, prefix))):
            if word.startswith(prefix) and shlex.quote(word) == word:
                print(word)


def _find_candidates(command: Any, words: list[str], prefix: str) -> Iterable[str]:
    """Return candidates for the word that follows `words` and starts with `prefix`."""
    positionals: list[str] = []
    command_path: list[str] = []
    for previous_word, word in pairwise(["", *words]):
        if word in getattr(command, "commands", ()):
            command = command.commands[word]
            command_path.append(word)
        elif not word.startswith("-") and not _find_value_option(command, previous_word):
            positionals.append(word)
    if prefix.startswith("-"):
        return ["--help", *(name for parameter in command.params for name in parameter.opts)]
    if hasattr(command, "commands"):
        return [name for name, subcommand in command.commands.items() if not subcommand.hidden]
    if words and (option := _find_value_option(command, words[-1])):
        return _get_choices(option)
    if not (arguments := _get_parameters(command, "argument")):
        return []
    argument = arguments[min(len(positionals), len(arguments) - 1)]
    if not positionals and re.search(r"\b(ID|MODEL)\b", argument.metavar or ""):
        from orchestrator.tracking.journal import Journal

        return [journal.key[:8] for journal in Journal.list_recent(_MAX_RUN_IDS)]
    if "KEY=VALUE" in (argument.metavar or ""):
        tokens = [token for word in words for token in word.split("=", 1)]
        config_dir = dict(pairwise(tokens)).get("--config-dir")
        is_cluster = command_path[0] == "cluster"
        return _complete_override(
            positionals, prefix, Path(config_dir) if config_dir else None, is_cluster
        )
    return _get_choices(argument)


def _get_parameters(command: Any, kind: Literal["argument", "option"]) -> list[Any]:
    return [parameter for parameter in command.params if parameter.param_type_name == kind]


def _get_choices(parameter: Any) -> list[str]:
    return parameter.metavar.split("|") if "|" in (parameter.metavar or "") else []


def _find_value_option(command: Any, name: str) -> Any:
    """Return the option of `command` that is called `name` and takes a value, or None."""
    options = _get_parameters(command, "option")
    return next((option for option in options if name in option.opts and not option.is_flag), None)


def _complete_override(
    overrides: list[str], prefix: str, config_dir: Path | None, is_cluster: bool
) -> Iterable[str]:
    """Return a config group's options, or the keys of the groups that `overrides` select."""
    from orchestrator.commands.config import list_options, resolve_settings
    from orchestrator.commands.invocation import Invocation
    from orchestrator.config.settings import flatten_settings

    with suppress(OrchestratorError):
        groups = list_options(config_dir)
        if "=" in prefix:
            group, completed_part = prefix.partition("=")[0], re.sub(r"[^=,]*$", "", prefix)
            return [completed_part + name for name in groups.get(group, ())]
        group_overrides = [word for word in overrides if word.partition("=")[0] in groups]
        invocation = Invocation.from_overrides(
            _CLUSTER_OVERRIDES if is_cluster else group_overrides, config_dir
        )
        keys = flatten_settings(resolve_settings(invocation))
        return [f"{key}=" for key in (*keys, *groups) if key.startswith("cluster") == is_cluster]
    return []
