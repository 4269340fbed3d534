"""The API must return the same predictions as `Model.predict`."""

import csv
import gzip
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.writers import encode_image, make_pixels, write_files


def predict_locally(server, inputs):
    return [vars(prediction) for prediction in server.model.predict(inputs)]


def assert_predictions_match(response, expected):
    """Compare with a tolerance, because batch size and thread count affect rounding."""
    assert response.status_code == 200, response.text
    assert response.json() == [
        prediction | {"probabilities": pytest.approx(prediction["probabilities"], abs=1e-6)}
        for prediction in expected
    ]


def assert_concurrent_clients_get_correct_predictions(server):
    batches = [
        (make_pixels(41 if seed % 9 == 0 else 1, seed=seed) // 16).tolist() for seed in range(100)
    ]
    with ThreadPoolExecutor(50) as clients:
        futures = [clients.submit(server.post, json={"inputs": batch}) for batch in batches]
        # Use the same Model object during the requests, as a notebook may.
        expected_by_batch = [predict_locally(server, batch) for batch in batches]
    for future, expected in zip(futures, expected_by_batch, strict=True):
        assert_predictions_match(future.result(), expected)


@pytest.mark.parametrize("shape", [(64,), (8, 8), (3, 64), (3, 1, 8, 8), (3, 8, 8, 1), (1500, 64)])
def test_json_pixels_match_predict(digit_server, shape):
    inputs = np.random.default_rng(0).integers(0, 17, shape).tolist()
    response = digit_server.post(json={"inputs": inputs})
    assert_predictions_match(response, predict_locally(digit_server, inputs))


def test_json_rows_match_predict(table_server, members):
    rows = json.loads(members[:8].to_json(orient="records"))
    assert rows[0]["spend"] is None
    for inputs in (rows, rows[0], [list(row.values()) for row in rows]):
        response = table_server.post(json={"inputs": inputs})
        assert_predictions_match(response, predict_locally(table_server, inputs))


def test_uploaded_images_and_pixel_tables_match_predict(digit_server, tmp_path, monkeypatch):
    rows = "\n".join(",".join(map(str, row)) for row in make_pixels(2, (64,)) // 16)
    files = {
        "a.png": encode_image("white"),
        "rows.csv": rows.encode(),
        "große.JPG": encode_image("gray", (300, 200), "JPEG"),
        "no suffix": encode_image("red", image_format="WEBP"),
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    assert_predictions_match(digit_server.upload(files), predict_locally(digit_server, list(files)))


def test_uploaded_tables_match_predict(table_server, members, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members.to_excel("a.xlsx", index=False)
    members.to_parquet("b.parquet")
    text = members.to_csv(index=False, sep=";", decimal=",")
    write_files(
        tmp_path, {"c.csv": text.encode("utf-16"), "d.csv.gz": gzip.compress(text.encode())}
    )
    files = {file.name: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    assert_predictions_match(table_server.upload(files), predict_locally(table_server, list(files)))


def test_table_reader_warnings_are_returned_in_header(table_server, members):
    text = members[1:4].to_csv(index=False).replace(",no\n", "\n", 1)
    warnings = json.loads(table_server.upload({"año.csv": text}).headers["Orchestrator-Notes"])
    assert warnings[-1].startswith("año.csv: padded line 2 with empty trailing cells")


def test_csv_response_escapes_formulas(image_server):
    files = {"=cmd().png": encode_image("red")}
    response = image_server.upload(files, "/predict?format=csv")
    assert response.headers["Content-Type"] == "text/csv; charset=utf-8"
    assert response.text == image_server.upload(files, headers={"Accept": "text/csv"}).text
    header, row = csv.reader(io.StringIO(response.text))
    assert header[2:] == [f"probability_{name}" for name in image_server.model.classes]
    assert row[:2] == ["'=cmd().png", image_server.model.classes[0]]


@pytest.mark.parametrize("kind", ["digit", "image", "table", "vector"])
def test_openapi_references_resolve_and_examples_are_valid(request, kind):
    server = request.getfixturevalue(f"{kind}_server")
    text = server.get("/openapi.json").text
    schema = json.loads(text)
    assert set(re.findall(r'schemas/(\w+)"', text)) == set(schema["components"]["schemas"])
    operations = {path: item["post"] for path, item in schema["paths"].items() if "post" in item}
    assert list(operations) == (["/predict", "/digit"] if kind == "digit" else ["/predict"])
    for path, operation in operations.items():
        example = operation["requestBody"]["content"]["application/json"]["example"]
        assert server.post(path, json=example).json()[0]["label"] in server.model.classes


def test_docs_policy_differs_from_default_only_in_image_scheme(vector_server):
    policy = vector_server.get("/").headers["Content-Security-Policy"]
    assert "unsafe" not in policy
    assert "require-trusted-types-for 'script'" in policy
    docs_policy = vector_server.get("/docs").headers["Content-Security-Policy"]
    assert docs_policy == policy.replace("img-src 'self' blob:", "img-src 'self' data:") != policy


def test_batcher_returns_correct_rows_to_concurrent_clients(digit_server):
    assert_concurrent_clients_get_correct_predictions(digit_server)


def test_user_network_with_lazy_import_serves_concurrent_clients(
    project, serve_bundle, train_bundle
):
    bundle = train_bundle("experiment=digits", "model._target_=nets.Net", "train.steps=1")
    (project / "parts" / "activation.py").unlink()  # The server must use the bundle's snapshot.
    assert_concurrent_clients_get_correct_predictions(serve_bundle(bundle))
