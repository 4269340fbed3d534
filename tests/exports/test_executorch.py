"""ExecuTorch exports, run with the examples in docs/export.md."""

import json

import numpy as np
import pandas as pd
import pytest

from support.commands import run_cli

pytest.importorskip("executorch")


def test_cli_quantizes_cnn_without_library_output(image_model, run_docs_example, tmp_path):
    arguments = image_model.bundle, "--out", "model.pte", "--int8", "--json"
    process = run_cli("export", *arguments, cwd=tmp_path)
    result = json.loads(process.stdout)
    assert process.stderr.splitlines() == [f"Warning: {text}" for text in result["warnings"]]
    assert (result["path"], result["format"]) == (str(tmp_path / "model.pte"), "executorch")
    assert result["int8"]["float32"]["max_difference"] < 1e-5 < result["max_difference"]
    assert str(image_model.data_path).encode() not in (tmp_path / "model.pte").read_bytes()

    image = np.tile(np.float32([100, 5, 0]).reshape(3, 1, 1), (1, 1, 8, 8))
    example = run_docs_example("One image", tmp_path, pixels=image)
    assert example.classes == list(image_model.model.classes)
    expected = image_model.predict_array(image)
    assert example.probabilities.numpy() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "changes", [{}, {"plan": None, "spend": None, "joined": None}, {"town": "x", "plan": " BASIC"}]
)
def test_docs_row_example_matches_predict(table_model, customers, run_docs_example, changes):
    row = customers.iloc[1].to_dict() | changes
    times = {name: cell.timestamp() for name, cell in row.items() if isinstance(cell, pd.Timestamp)}
    directory = table_model.get_export(format="executorch").path.parent
    example = run_docs_example("One row", directory, row=row | times)
    assert example.probabilities.numpy() == pytest.approx(table_model.predict_array(row), abs=1e-5)


def test_compat_patches_are_restored():
    from orchestrator.exports import executorch_compat as compat

    def get_state():
        thread_count = compat.portable_lib._threadpool_get_thread_count()
        return thread_count, compat.quantize_pt2e._fold_conv_bn_qat

    thread_count, fold_function = get_state()
    with compat.resize_thread_pool(thread_count + 1), compat.skip_qat_batch_norm_folding():
        assert get_state()[0] == thread_count + 1
        assert get_state()[1] is not fold_function
    assert get_state() == (thread_count, fold_function)


def test_compat_raises_if_private_name_is_missing(monkeypatch):
    from orchestrator.exports import executorch_compat as compat

    monkeypatch.delattr(compat.quantize_pt2e, "_fold_conv_bn_qat")
    with pytest.raises(AttributeError, match="_fold_conv"), compat.skip_qat_batch_norm_folding():
        pass
