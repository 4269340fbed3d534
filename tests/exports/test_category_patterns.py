"""The ONNX graph must assign each cell the same category index as `predict`."""

import unicodedata

import onnxruntime
import pytest
from onnx import TensorProto, helper

from orchestrator.data.tables.readers import convert_to_table
from orchestrator.data.tables.schema import CategoryColumn
from orchestrator.data.tables.type_inference import get_category_keys
from orchestrator.exports.onnx_columns import add_column_inputs
from orchestrator.exports.signature import get_category_indices

UNICODE_VALUES = [
    "Straße",
    "İzmir",
    "ΟΔΟΣ",
    "Việt Nam",
    "한국",
    "ｶﾞｽ",
    "㈱東京",
    "m²",
    "Ⅳ",
    "ﬁne™",
    "Inc.",
    "🐕",
]
REGEX_VALUES = ["a.b", "a|b", "(x", "[^y]", "\\d+", "$5*", "a-z", "3+", "#1 & ~2", "NA."]
NUMERIC_VALUES = ["0", "1", "007", "-2", "1.5", "1,500", "10", "100", "2.25"]
CATEGORY_VALUES = [*UNICODE_VALUES, *REGEX_VALUES, *NUMERIC_VALUES]
MISSING_VALUES = ["", "nan", "None", "<NA>", "?"]
OTHER_VALUES = ["axb", "a", "b", "5", "true", "Y", "no", "F", "1,000"]


def make_spelling_variants(text):
    forms = [unicodedata.normalize(form, text) for form in ("NFD", "NFKC")]
    padded = f" {text.replace(' ', chr(0xA0) * 2)}\t"
    return [text, text.upper(), text.lower(), *forms, padded, f"{text}.", f"{text}x"]


def get_onnx_category_indices(column, cells):
    graph_input, graph_output = (
        helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", 1]) for name in "ab"
    )
    graph = helper.make_graph(
        [helper.make_node("Identity", ["a"], ["b"])], "g", [graph_input], [graph_output]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    add_column_inputs(model, [column])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {column.name: cells})[0][:, 0]


@pytest.mark.parametrize(
    "values",
    [[*CATEGORY_VALUES, ""], ["Yes", "No"], ["0", "1", ""], [""], [*map(str, range(100))]],
)
def test_onnx_category_index_matches_predict_for_each_spelling(values):
    keys = get_category_keys(convert_to_table({"_a": values})["_a"])
    column = CategoryColumn(name="_a", missing_fraction=0, values=tuple(sorted(set(keys))))
    texts = [*CATEGORY_VALUES, *MISSING_VALUES, *OTHER_VALUES]
    cells = [cell for text in texts for cell in make_spelling_variants(text)]
    cells += ["1.0", "01", "+1", "1,0", "1.50", "1,5", "-2.00", "7", "0.0", "2,25"]
    expected = get_category_indices(convert_to_table({"_a": cells}), column)
    actual = get_onnx_category_indices(column, cells)
    assert dict(zip(cells, actual, strict=True)) == dict(zip(cells, expected, strict=True))
    assert set(actual) > {-1}
