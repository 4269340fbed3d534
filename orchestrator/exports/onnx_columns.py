"""The input nodes of a table model's ONNX graph: one named input per raw column.

Categories are matched with regular expressions in RE2 syntax, because ONNX has no Unicode
normalization and no locale-independent case folding. The patterns invert `fold_text`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from orchestrator.data.tables.booleans import BOOLEAN_LITERALS
from orchestrator.data.tables.cells import MISSING_LITERALS, fold_text
from orchestrator.data.tables.readers import convert_to_table
from orchestrator.data.tables.schema import CategoryColumn, ColumnEncoding
from orchestrator.exports.signature import UNSEEN_CATEGORY, get_category_indices

BATCH_DIMENSION = "batch"
_BASIC_MULTILINGUAL_PLANE = range(0x10000)
_WHITESPACE = r"[\t-\r\x1c-\x1f\x85\pZ]"
_CANDIDATE_SUFFIXES = ("", ".", "0", "00", ".0", ".00", ",0", ",00")
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?", re.ASCII)


def add_column_inputs(model: onnx.ModelProto, columns: Sequence[ColumnEncoding]) -> None:
    """Replace the matrix input of `model` with one input for each of `columns`, in place."""
    names = {column.name for column in columns}
    # Inputs share a namespace with all graph values, so use a prefix that no column name has.
    prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in names))
    graph = model.graph
    output_name = graph.output[0].name
    onnx.compose.add_prefix_graph(graph, prefix, inplace=True)
    axis_name = f"{prefix}/axis"
    matrix_columns = [f"{prefix}/{index}" for index in range(len(columns))]
    nodes = [helper.make_node("Constant", [], [axis_name], value_ints=[1])]
    for column, matrix_column in zip(columns, matrix_columns, strict=True):
        nodes += _make_column_nodes(column, matrix_column, axis_name)
    nodes.append(helper.make_node("Concat", matrix_columns, [graph.input[0].name], axis=1))
    nodes += graph.node
    if output_name not in names:
        nodes.append(helper.make_node("Identity", [graph.output[0].name], [output_name]))
        graph.output[0].name = output_name
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(map(_make_input, columns))


def _make_input(column: ColumnEncoding) -> onnx.ValueInfoProto:
    dtype = TensorProto.STRING if isinstance(column, CategoryColumn) else TensorProto.DOUBLE
    return helper.make_tensor_value_info(column.name, dtype, [BATCH_DIMENSION])


def _make_column_nodes(
    column: ColumnEncoding, output_name: str, axis_name: str
) -> Iterator[onnx.NodeProto]:
    """Yield nodes that convert the input `column` to a float64 tensor of shape (batch, 1)."""
    values_name = column.name
    if isinstance(column, CategoryColumn):
        values_name = f"{output_name}/index"
        yield from _make_category_index_nodes(column, values_name)
    yield helper.make_node("Unsqueeze", [values_name, axis_name], [output_name])


def _make_category_index_nodes(
    column: CategoryColumn, output_name: str
) -> Iterator[onnx.NodeProto]:
    """Yield nodes that compute the category index as the sum of the matching bits, minus 1."""
    terms = [f"{output_name}/offset"]
    yield _make_constant(terms[0], -1)
    for bit, pattern in enumerate(_build_bit_patterns(column)):
        match, is_set, weight, term = (
            f"{output_name}/{name}{bit}" for name in ("match", "is_set", "weight", "term")
        )
        yield helper.make_node("RegexFullMatch", [column.name], [match], pattern=pattern)
        yield helper.make_node("Cast", [match], [is_set], to=TensorProto.DOUBLE)
        yield _make_constant(weight, 2**bit)
        yield helper.make_node("Mul", [is_set, weight], [term])
        terms.append(term)
    yield helper.make_node("Sum", terms, [output_name])


def _make_constant(name: str, value: float) -> onnx.NodeProto:
    tensor = numpy_helper.from_array(np.array(value, np.float64))
    return helper.make_node("Constant", [], [name], value=tensor)


def _build_bit_patterns(column: CategoryColumn) -> list[str]:
    """Return, for each bit of `category index + 1`, a pattern for the cells that set that bit.

    With this binary encoding, 100 categories need 7 matches instead of 100.
    """
    patterns = list(_iter_category_patterns(column))
    patterns_by_bit = (
        [pattern for index, pattern in patterns if (index + 1) >> bit & 1]
        for bit in range(len(column.values).bit_length())
    )
    return [f"{_WHITESPACE}*{_join_alternatives(group)}{_WHITESPACE}*" for group in patterns_by_bit]


def _iter_category_patterns(column: CategoryColumn) -> Iterator[tuple[int, str]]:
    """Yield pairs of a category index and a pattern for spellings of that category.

    Candidate spellings are generated here, and the encoder of `predict` assigns their categories.
    """
    literals = {*column.values, *MISSING_LITERALS, *BOOLEAN_LITERALS}
    numbers = [literal for literal in literals if _NUMBER_PATTERN.fullmatch(literal)]
    number_forms = [form for number in numbers for form in (f"+{number}", number.replace(".", ","))]
    candidates = list(product(sorted({*literals, *number_forms}), _CANDIDATE_SUFFIXES))
    table = convert_to_table({column.name: [stem + suffix for stem, suffix in candidates]})
    indices = get_category_indices(table, column).astype(np.int64).tolist()
    suffixes_by_stem: dict[tuple[int, str], list[str]] = defaultdict(list)
    for (stem, suffix), index in zip(candidates, indices, strict=True):
        if index != UNSEEN_CATEGORY:
            suffixes_by_stem[index, stem].append(suffix)
    for (index, stem), suffixes in suffixes_by_stem.items():
        yield index, _build_text_pattern(stem) + _join_alternatives(map(re.escape, suffixes))
        if stem.isdecimal() and "" in suffixes:
            yield index, f"0+{stem}"


def _build_text_pattern(folded_text: str) -> str:
    """Return a pattern for the strings that `fold_text` maps to `folded_text`."""
    tokens = _compile_tokenizer().findall(folded_text)
    return "".join(
        f"{_WHITESPACE}+" if token == " " else _build_token_pattern(token) for token in tokens
    )


@cache
def _build_token_pattern(token: str) -> str:
    characters = [*_build_inverse_folding().get(token, ()), *[token] * (len(token) == 1)]
    character_class = f"[{''.join(map(_escape_in_class, characters))}]"
    decomposed = token if len(token) > 1 else unicodedata.normalize("NFD", token)
    if len(decomposed) == 1:
        return character_class
    return _join_alternatives([character_class, "".join(map(_build_token_pattern, decomposed))])


@cache
def _build_inverse_folding() -> dict[str, list[str]]:
    """Map folded text to the other characters that fold to it, such as "ss" to the sharp s."""
    sources = defaultdict(list)
    for character in map(chr, _BASIC_MULTILINGUAL_PLANE):
        if (folded := fold_text(character)) and folded != character and " " not in folded:
            sources[folded].append(character)
    return dict(sources)


@cache
def _compile_tokenizer() -> re.Pattern[str]:
    """Return a pattern that matches one character, or a sequence that one character folds to."""
    sequences = [text for text in _build_inverse_folding() if len(text) > 1]
    return re.compile("|".join([*map(re.escape, sorted(sequences, key=len, reverse=True)), "."]))


def _escape_in_class(character: str) -> str:
    return f"\\{character}" if character in "\\[]^-" else character


def _join_alternatives(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"
