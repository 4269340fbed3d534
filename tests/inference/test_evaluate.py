"""The `evaluate` command: its metrics, and the data that it accepts."""

import shutil

import numpy as np
import pytest
from data.writers import RecordingReporter, make_pixels, write_ctf, write_files
from sklearn import metrics

import orchestrator
from orchestrator.commands.evaluate import evaluate_model
from orchestrator.commands.invocation import Invocation
from orchestrator.errors import DataError
from orchestrator.inference.results import ClassScore, Evaluation
from support.commands import run_cli, run_cli_json

IMAGES, LABELS = make_pixels(50, seed=1), np.arange(50) % 3


def run_evaluate(trained, data_path=None, reporter=None):
    invocation = Invocation.from_overrides([f"data.path={data_path}"] if data_path else [])
    return evaluate_model(trained.bundle, invocation, reporter or RecordingReporter(), trust=False)


def get_last_message(trained, data_path):
    run_evaluate(trained, data_path, reporter := RecordingReporter())
    return reporter.notes[-1]


def write_pixel_table(path, header=()):
    rows = np.column_stack([LABELS, IMAGES.reshape(50, -1)])
    np.savetxt(path, rows, "%d", ",", header=",".join(map(str, header)), comments="")
    return path


def test_metrics_match_scikit_learn(idx_model):
    predictions = idx_model.model.predict(IMAGES)
    predicted = [int(prediction.label) for prediction in predictions]
    probabilities = np.float32([[*prediction.probabilities.values()] for prediction in predictions])
    result = run_cli_json("evaluate", idx_model.bundle)
    assert result["classes"] == ["0", "1", "2"]
    assert (result["correct"], result["total"]) == (sum(predicted == LABELS), 50)
    assert result["accuracy"] == metrics.accuracy_score(LABELS, predicted)
    assert result["loss"] == pytest.approx(metrics.log_loss(LABELS, probabilities), rel=1e-5)
    assert result["confusion"] == metrics.confusion_matrix(LABELS, predicted).tolist()
    np.testing.assert_allclose(
        [list(scores.values()) for scores in result["per_class"].values()],
        np.transpose(metrics.precision_recall_fscore_support(LABELS, predicted, zero_division=0)),
    )


def test_per_class_metrics_are_zero_for_absent_class():
    evaluation = Evaluation(("a", "b"), np.array([[3, 0], [0, 0]]), 0.1, 1)
    assert evaluation.per_class == {"a": ClassScore(1, 1, 1, 3), "b": ClassScore(0, 0, 0, 0)}


def test_cli_prints_accuracy_and_confusion_matrix(image_model):
    evaluation = orchestrator.evaluate(image_model.bundle, quiet=True)
    process = run_cli("evaluate", image_model.bundle, f"data.path={image_model.data_path}")
    lines = process.stdout.splitlines()
    assert lines[0].startswith(f"{evaluation.correct}/6 ")
    assert lines[-1].split() == ["dog", *map(str, evaluation.confusion[1])]


def test_evaluate_accepts_other_format_than_training_data(idx_model, tmp_path):
    expected = run_evaluate(idx_model)
    for path in (
        write_ctf(tmp_path / "new.txt", IMAGES / 255, LABELS),
        write_pixel_table(tmp_path / "headerless.csv"),
        write_pixel_table(tmp_path / "named.csv", ["label", *(f"px{n}" for n in range(64))]),
    ):
        actual = run_evaluate(idx_model, path)
        assert actual.loss == pytest.approx(expected.loss, rel=1e-5)
        assert actual.confusion.tolist() == expected.confusion.tolist()


def test_model_trained_without_header_finds_label_column_by_header(train_model, tmp_path):
    trained = train_model(write_pixel_table(tmp_path / "headerless.csv"))
    named_path = write_pixel_table(tmp_path / "named.csv", ["label", *range(64)])
    expected = run_evaluate(trained, trained.data_path)
    assert run_evaluate(trained, named_path).to_json() == expected.to_json()


def test_evaluate_accepts_single_class_directory_and_skips_corrupt_image(image_model, tmp_path):
    shutil.copytree(image_model.data_path / "test" / "dog", tmp_path / "dog")
    write_files(tmp_path, {"dog/bad.png": b""})
    evaluation = run_evaluate(image_model, tmp_path, reporter := RecordingReporter())
    expected_row = run_evaluate(image_model).confusion[1].tolist()
    assert evaluation.confusion.tolist() == [[0, 0], expected_row]
    assert "bad.png: empty file" in reporter.notes[-1]


def test_evaluate_maps_boolean_aliases_and_skips_unlabeled_rows(table_model, customers, tmp_path):
    customers[:-1].to_csv(tmp_path / "words.csv")
    labels = [*(customers.churn == "yes").astype(int)[:-1], None]
    customers.assign(churn=labels).to_csv(tmp_path / "digits.csv")
    evaluation = run_evaluate(table_model, tmp_path / "digits.csv", reporter := RecordingReporter())
    assert evaluation.to_json() == run_evaluate(table_model, tmp_path / "words.csv").to_json()
    assert reporter.notes[-1] == "Unlabeled rows skipped: 1."


def test_evaluate_warns_only_on_training_data(table_model, image_model):
    warning = "trained on this data"
    assert warning in get_last_message(table_model, table_model.data_path)
    assert warning in get_last_message(image_model, image_model.data_path / "train")
    assert warning not in get_last_message(image_model, image_model.data_path)


def test_evaluate_rejects_unknown_label_and_missing_target(table_model, customers, tmp_path):
    customers.assign(churn="maybe").to_csv(tmp_path / "new.csv")
    with pytest.raises(DataError, match="training data lacks: maybe"):
        run_evaluate(table_model, tmp_path / "new.csv")
    customers.drop(columns="churn").to_csv(tmp_path / "new.csv")
    with pytest.raises(DataError, match="no column 'churn'"):
        run_evaluate(table_model, tmp_path / "new.csv")


def test_evaluate_rejects_absent_or_changed_test_split(train_model, customers, tmp_path):
    path = tmp_path / "churn.csv"
    customers.to_csv(path)
    with pytest.raises(DataError, match="no test split"):
        run_evaluate(train_model(path, "data.target=churn", "data.test_size=0"))
    trained = train_model(path, "data.target=churn")
    customers[1:].to_csv(path)
    with pytest.raises(DataError, match="has changed since"):
        run_evaluate(trained)
    path.unlink()
    with pytest.raises(DataError, match=r"(?s)does not exist.*data\.path=PATH"):
        run_evaluate(trained)


def test_evaluate_and_predict_reject_nonfinite_output(train_model, tmp_path):
    trained = train_model(write_ctf(tmp_path / "small.ctf", IMAGES[:, 0] / 1e4, LABELS))
    huge_path = write_ctf(tmp_path / "huge.ctf", np.full((2, 8), 3e38), [0, 1])
    with pytest.raises(DataError, match="is not finite"):
        run_evaluate(trained, huge_path)
    with pytest.raises(DataError, match=r"huge\.ctf:1 is not finite"):
        trained.model.predict(huge_path)
