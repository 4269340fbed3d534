"""Invalid requests get a 4xx status with an actionable message, and the server keeps running."""

import gzip
import io
import json
import socket
import struct
import zipfile
import zlib
from http.client import HTTPResponse
from urllib.parse import urlsplit

import openpyxl
import pytest
from data.writers import encode_image

VALID_BODY = {"inputs": [[0] * 64]}
JSON_HEADERS = {"Content-Type": "application/json"}
PNG = encode_image("white")


def assert_error(response, status, message):
    assert response.status_code == status, response.text
    assert message in response.json()["detail"]


def make_png_with_declared_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def open_connection(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)


def send_incomplete_upload(server, content_length):
    """Send the headers and the first line of the body, and return the open connection."""
    connection = open_connection(server)
    request = (
        "POST /predict HTTP/1.1\r\nHost: localhost\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n"
        f"Content-Length: {content_length}\r\n\r\n--b\r\n"
    )
    connection.sendall(request.encode())
    return connection


def read_status(connection):
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status


@pytest.fixture(scope="module")
def limited_server(serve_bundle, digit_server):
    sizes = {"upload_bytes": 5000, "json_bytes": 2000, "request_pixels": 100, "stroke_points": 5}
    return serve_bundle(digit_server.model.folder, files=3, samples=2, silent_seconds=0.5, **sizes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "not valid JSON"),
        ('{"inputs": [1,', "not valid JSON"),
        (b'{"inputs": "\xff"}', "not valid JSON"),
        ('{"inputs": [NaN]}', "no NaN"),
        pytest.param("[" * 100_000, "not valid JSON", id="too deep for the parser"),
        pytest.param('{"inputs": %s}' % ("[" * 90 + "1" + "]" * 90), "equal length", id="nested"),
        pytest.param('{"inputs": [%s]}' % ("9" * 400), "finite numbers", id="long number"),
        ("[1]", 'only key is "inputs"'),
        ('{"inputs": []}', "non-empty list"),
        ('{"inputs": [[]]}', "Give that shape"),
        ('{"inputs": [1e999]}', "finite numbers"),
        ('{"inputs": [null]}', "finite numbers"),
        ('{"inputs": [[1], [1, 2]]}', "equal length"),
        ('{"inputs": [1, 2, 3]}', "(1, 8, 8)"),
        ('{"inputs": {"a": 1}}', "not a table of pixels"),
        pytest.param(json.dumps({"inputs": [255] * 64}), "from 0 to 16", id="above pixel_max"),
    ],
)
def test_image_model_rejects_invalid_json(digit_server, body, message):
    assert_error(digit_server.post(data=body, headers=JSON_HEADERS), 422, message)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([{}], "empty"),
        ([[]], "empty"),
        ([{"spend": 1}], "missing the columns weight"),
        ([{"spend": [1]}], "a list or an object in a cell"),
        ([{"spend": 1}, 2], "Input 1 differs from input 0"),
        ([[1], [1, 2]], "Input 1 differs from input 0"),
        (["much", *[None] * 5], "'much' is not a number"),
        ([*[None] * 4, "soon", None], "column joined"),
    ],
)
def test_table_model_rejects_invalid_rows(table_server, inputs, message):
    assert_error(table_server.post(json={"inputs": inputs}), 422, message)


@pytest.mark.parametrize(
    ("strokes", "message"),
    [
        ([], "no line"),
        ([[[5, 5], [5, 5]], [[9, 9]]], "no line"),
        ([[]], "lists of points"),
        ("7", "lists of points"),
        ([[1, 2]], "two finite numbers"),
        ([[[1, 2], [3, 1e300]]], "two finite numbers"),
    ],
)
def test_digit_route_rejects_invalid_strokes(digit_server, strokes, message):
    assert_error(digit_server.post("/digit", json={"strokes": strokes}), 422, message)


def test_request_text_is_never_used_as_path(digit_server, table_server, members, tmp_path):
    image_path, table_path = tmp_path / "a.png", tmp_path / "a.csv"
    image_path.write_bytes(PNG)
    members.to_csv(table_path, index=False)
    for server, path in ((digit_server, str(image_path)), (table_server, str(table_path))):
        assert server.model.predict(path)
        for inputs in (path, [path], [[path]], {"path": path}):
            assert server.post(json={"inputs": inputs}).status_code == 422
        assert server.upload({path: b"nothing"}).status_code == 422
        assert server.post(files={"files": (None, path)}).status_code == 400
    assert image_path.read_bytes() == PNG
    for path in ("/page/..%2Fapp.py", "/page/%2E%2E", "/page/a%00"):
        assert digit_server.get(path).status_code == 404


@pytest.mark.parametrize(
    ("name", "content", "status", "message"),
    [
        ("a.png", b"", 422, "a.png is not a readable image"),
        ("a.pdf", b"%PDF-1.7", 422, "a.pdf is not a readable image"),
        ("a.png", encode_image("red", image_format="EPS"), 422, "not a readable image"),
        ("a.png", PNG[:50], 422, "a.png: truncated"),
        ("a.png", make_png_with_declared_size(9000, 9000), 413, "more than 65 megapixels"),
        ("a.png", make_png_with_declared_size(10**6, 10**6), 413, "more than 65 megapixels"),
    ],
    ids=["empty", "pdf", "postscript", "truncated", "above limit", "above Pillow's limit"],
)
def test_upload_rejects_invalid_image(digit_server, name, content, status, message):
    for path in ("/predict", "/digit"):
        assert_error(digit_server.upload({name: content}, path), status, message)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.xlsx", "a.parquet", "a.ctf", "a.png"])
def test_corrupt_table_error_starts_with_upload_name(table_server, name):
    for content in (b"", bytes(range(256))):
        response = table_server.upload({name: content})
        assert response.status_code == 422
        assert response.json()["detail"].startswith(name)


def test_table_size_limits_apply_after_decompression(serve_bundle, table_server, members):
    bundle = table_server.model.folder
    server = serve_bundle(bundle, unpacked_bytes=50_000, samples=200, json_cells=50)
    text, archive = members.to_csv(index=False), io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("sheet.xml", text * 9)
    for name, content in {
        "a.gz": gzip.compress(text.encode() * 9),
        "a.xlsx": archive.getvalue(),
        "a.parquet": members.assign(town=members.town * 400).to_parquet(),
    }.items():
        response = server.upload({name: content})
        assert_error(response, 413, f"{name} decompresses to more than 0.05 MB")
    assert_error(server.upload({"a.csv": text, "b.csv": text}), 413, "320 rows")
    assert_error(server.post(json={"inputs": [{}] * 201}), 413, "201 rows")
    assert_error(server.post(json={"inputs": [dict.fromkeys("abcdefgh", 1)] * 8}), 413, "50 cells")
    assert_error(table_server.post(json={"inputs": [0] * 20_001}), 413, "20,000 columns")

    sparse_workbook, sparse_file = openpyxl.Workbook(), io.BytesIO()
    sparse_workbook.active["A1"] = sparse_workbook.active["XFD1048576"] = 1
    sparse_workbook.save(sparse_file)
    assert server.upload({"sparse.xlsx": sparse_file.getvalue()}).status_code in (413, 422)
    assert len(server.upload({"a.csv": text}).json()) == 160


@pytest.mark.parametrize("limit", ["table_memory_bytes", "table_seconds"])
def test_table_worker_is_killed_above_limit(serve_bundle, digit_server, limit):
    server = serve_bundle(digit_server.model.folder, **{limit: 0})
    assert_error(server.upload({"a.csv": "1,2"}), 413, "a.csv takes more than")


def test_request_above_limit_gets_413(limited_server):
    upload, post = limited_server.upload, limited_server.post
    assert_error(upload({"a.png": bytes(5000)}), 413, "limit of 0.005 MB")
    assert_error(post(data=iter([b" " * 900] * 3), headers=JSON_HEADERS), 413, "0.002 MB")
    for names in ("abcd", "abcdef"):
        assert_error(upload(dict.fromkeys(names, PNG)), 413, "more than 3 files")
    assert_error(upload(dict.fromkeys("abc", PNG)), 413, "megapixels in total")
    assert_error(post(json={"inputs": [[0] * 64] * 3}), 413, "3 rows or images")
    assert_error(post("/digit", json={"strokes": [[[0, 0]] * 6]}), 413, "5 points")
    assert limited_server.get("/model").json()["limits"]["samples"] == 2


def test_large_content_length_is_rejected_before_body_arrives(digit_server):
    assert read_status(send_incomplete_upload(digit_server, 10**10)) == 413


def test_oversized_header_closes_connection(digit_server):
    with open_connection(digit_server) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nLong: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 50_000_000)


def test_stalled_uploads_block_no_request_and_time_out(digit_server, limited_server):
    stalled_connections = [send_incomplete_upload(digit_server, 1000) for _ in range(50)]
    assert digit_server.upload({"a.png": PNG}).ok
    for connection in stalled_connections:
        connection.close()
    assert read_status(send_incomplete_upload(limited_server, 1000)) == 408


def test_unsupported_or_malformed_body_is_rejected(digit_server):
    post, multipart_headers = digit_server.post, {"Content-Type": "multipart/form-data; boundary=b"}
    assert_error(post(data=json.dumps(VALID_BODY)), 415, "Content-Type: application/json")
    assert_error(post(json=VALID_BODY, headers={"Content-Encoding": "gzip"}), 415, "Encoding")
    assert_error(post(data=PNG, headers=multipart_headers), 400, "curl -F")
    part = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a.png"\r\n\r\n' + PNG
    assert_error(post(data=part + b"\r\n" + part, headers=multipart_headers), 400, "truncated")
    assert_error(post("/predict?format=xml", json=VALID_BODY), 400, "format=csv")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, 200),
    ],
)
def test_origin_check_rejects_foreign_host_and_cross_origin_post(digit_server, headers, status):
    response = digit_server.upload({"a.png": PNG}, headers=headers)
    assert response.status_code == status
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
