"""The prediction page and Swagger UI, in Chromium."""

import csv
import json
import shutil

import pytest
from data.writers import encode_image
from playwright.sync_api import expect, sync_playwright
from serving.strokes import DIGIT_VARIANTS, generate_strokes

CHROMIUM = shutil.which("chromium")
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}
# Chromium logs each 4xx response. Swagger UI logs that it uses its generic file input.
IGNORED_CONSOLE_PREFIXES = ("Failed to load", "Could not find component: JsonSchema_string_binary")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens a server's prediction page.

    On teardown, assert that no page logged an error, such as a Content-Security-Policy violation,
    requested another host, or overflowed its viewport.
    """
    pages, violations = [], []

    def open_page(server, **options):
        def check_console_message(message):
            if not message.text.startswith(IGNORED_CONSOLE_PREFIXES):
                violations.append(message.text)

        def check_request(request):
            if not request.url.startswith((server.url, f"blob:{server.url}")):
                violations.append(request.url)

        page = browser.new_page(reduced_motion="reduce", **options)
        page.on("pageerror", lambda error: violations.append(error))
        page.on("console", check_console_message)
        page.on("request", check_request)
        page.goto(server.url)
        expect(page.locator("h1")).to_contain_text("<b>name</b>")
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.close()
    assert violations == []


def to_page_coordinates(page, strokes):
    box = page.locator("#canvas").bounding_box()
    return [(stroke * box["width"] + (box["x"], box["y"])).tolist() for stroke in strokes]


def wait_for_label(page):
    expect(page.locator("#prediction")).to_have_attribute("aria-busy", "false")
    return page.locator("#label").text_content()


def make_file(name, content, media_type="image/png"):
    return {"name": name, "mimeType": media_type, "buffer": content}


def open_swagger_operation(page, operation_id):
    page.get_by_role("link", name="API docs").click()
    operation = page.locator(f"#operations-default-{operation_id}")
    operation.locator(".opblock-summary-control").click()
    return operation


def execute_swagger_operation(operation):
    """Press Execute, and return the JSON body of the response."""
    operation.get_by_role("button", name="Execute").click()
    response = operation.locator(".live-responses-table .response")
    expect(response.locator(".response-col_status")).to_have_text("200")
    return json.loads(response.locator(".highlight-code pre").text_content())


def test_canvas_recognizes_ten_digits_drawn_with_mouse(open_page, digit_server):
    page, labels = open_page(digit_server), []
    heights_and_origins = [(0.8, (0.25, 0.1)), (0.25, (0.8, 0.04)), (0.4, (0.05, 0.55))]
    for digit in DIGIT_VARIANTS:
        page.get_by_role("button", name="Clear").dispatch_event("click")
        strokes = generate_strokes(digit, 0, *heights_and_origins[int(digit) % 3], point_count=9)
        for first_point, *other_points in to_page_coordinates(page, strokes):
            page.mouse.move(*first_point)
            page.mouse.down()
            for point in other_points:
                page.mouse.move(*point)
            page.mouse.up()
        labels.append(wait_for_label(page))
    assert labels == list(DIGIT_VARIANTS)
    expect(page.locator("#chart .top-class bdi")).to_have_text("9")
    expect(page.locator("#input-preview")).to_be_visible()

    page.get_by_role("button", name="Clear").click()
    page.locator("#canvas").click()
    assert wait_for_label(page) == "", "a dot must not be classified"
    expect(page.locator("#prediction-error")).to_be_empty()


def test_digit_page_accepts_touch_keyboard_and_upload_on_phone(open_page, digit_server):
    page = open_page(digit_server, **PHONE)
    devtools = page.context.new_cdp_session(page)
    (stroke,) = to_page_coordinates(page, generate_strokes("0", 0, 0.7, (0.3, 0.1), point_count=12))
    for index, (x, y) in enumerate(stroke):
        event = {"type": "touchMove" if index else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        devtools.send("Input.dispatchTouchEvent", event)
    expect(page.locator("#label")).to_have_text("0")  # The label updates before the touch ends.
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    canvas_png = page.locator("#canvas").screenshot()
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#label")).to_be_empty()

    page.locator("#canvas").focus()
    for key in ("Space", "ArrowDown", "ArrowDown", "ArrowDown", "Space"):
        page.keyboard.press(key)
    assert wait_for_label(page) == "1"

    page.locator("#file-input").set_input_files(make_file("zero.png", canvas_png))
    expect(page.locator("#results .label")).to_have_text("0")
    page.get_by_label("Invert, crop and center").uncheck()
    expect(page.locator("#results canvas")).to_have_count(0)

    page.context.set_offline(True)
    page.locator("#canvas").press("Space")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#prediction-error")).to_contain_text("Cannot connect to the server")


def test_dropped_images_show_unsafe_names_as_text_and_download_csv(open_page, image_server):
    page, classes = open_page(image_server, **PHONE), image_server.model.classes
    files = {"=<img src=x>.png": encode_image("red"), "bad.png": b"", "b.png": encode_image("blue")}
    transfer = page.evaluate_handle(
        """(files) => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files)
                transfer.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
            return transfer;
        }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.locator("#drop-zone").dispatch_event("drop", {"dataTransfer": transfer})
    expect(page.locator("#results h3")).to_have_text(list(files))
    expect(page.locator("#results .error")).to_contain_text("bad.png is not a readable image")
    card = page.locator("#results .card").first
    assert card.locator("bdi").all_text_contents() == list(classes[:5])
    assert "NaN" not in card.text_content()
    card.get_by_role("button", name="Show all 1,000 classes").click()
    expect(card.locator("li")).to_have_count(1000)
    expect(page.locator("img")).to_have_count(2)

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == ["input", "'=<img src=x>.png", "b.png"]
    assert {len(row) for row in rows} == {1002}


def test_table_form_and_upload_match_predict(open_page, table_server, members):
    page, model = open_page(table_server), table_server.model
    controls = page.locator("#fields input, #fields select")
    types = controls.evaluate_all("all => all.map((input) => input.list ? 'list' : input.type)")
    assert types == ["number", "number", "select-one", "list", "date", "datetime-local"]

    def assert_shows_prediction(row):
        (expected,) = model.predict(row)
        assert wait_for_label(page) == expected.label
        probability = expected.probabilities[expected.label]
        expect(page.locator("#confidence")).to_have_text(f"{probability:.1%}")

    page.get_by_role("button", name="Predict").click()
    assert_shows_prediction(dict.fromkeys(members.columns[:-1]))
    page.get_by_label("<i>plan</i>").select_option("<b>pro</b>")
    entries = {"spend": "101.125", "town": "town av", "joined": "2025-03-04"}
    entries |= {"weight": "60", "seen": "2025-01-05T13:30"}
    for name, text in entries.items():
        page.get_by_label(name).fill(text)
    assert_shows_prediction(entries | {"<i>plan</i>": "<b>pro</b>", "spend": 101.125})

    page.get_by_label("weight (kg)").press("e")
    page.keyboard.press("Enter")
    expected_error = "Complete weight (kg), or leave it empty."
    expect(page.locator("#prediction-error")).to_have_text(expected_error)

    table_file = make_file("a.csv", members.to_csv().encode(), "text/csv")
    page.locator("#file-input").set_input_files(table_file)
    expect(page.locator("#results")).to_contain_text("160 rows; the first 100 are shown.")
    labels = [prediction.label for prediction in model.predict(members[:100])]
    assert page.locator("#results td:nth-child(2)").all_text_contents() == labels


def test_vector_form_matches_predict(open_page, vector_server):
    page = open_page(vector_server, **PHONE)
    page.get_by_label("3 numbers").fill("1, -2 0.5")
    page.get_by_role("button", name="Predict").click()
    assert wait_for_label(page) == vector_server.model.predict([1, -2, 0.5])[0].label


def test_swagger_ui_try_it_out_posts_json_example(open_page, vector_server):
    page = open_page(vector_server, **PHONE)
    operation = open_swagger_operation(page, "predict")
    expect(page.locator(".opblock-summary-path")).to_have_text(["/predict", "/model", "/health"])
    expect(operation).to_contain_text("Available values : json, csv")
    expect(operation).to_contain_text('"probabilities"')
    operation.get_by_role("button", name="Try it out").click()
    (prediction,) = execute_swagger_operation(operation)
    (expected,) = vector_server.model.predict([0, 0, 0])
    assert (prediction["input"], prediction["label"]) == ("0", expected.label)


def test_swagger_ui_try_it_out_uploads_image(open_page, image_server):
    page = open_page(image_server)
    operation = open_swagger_operation(page, "predict")
    operation.get_by_label("Request content type").select_option("multipart/form-data")
    operation.get_by_role("button", name="Try it out").click()
    operation.locator("input[type=file]").set_input_files(make_file("a.png", encode_image("red")))
    (prediction,) = execute_swagger_operation(operation)
    assert (prediction["input"], prediction["label"]) == ("a.png", image_server.model.classes[0])
    expect(page.locator("img")).to_have_count(0)


def test_swagger_ui_shows_training_data_text_literally(
    open_page, serve_bundle, table_server, tmp_path
):
    markup = "**kg** <u>x</u> [link](/health) ![image](/page/icon.svg)"
    path = shutil.copytree(table_server.model.folder, tmp_path / "bundle") / "bundle.json"
    path.write_text(path.read_text().replace('"kg"', json.dumps(markup)))
    page = open_page(serve_bundle(path.parent))
    request_body = open_swagger_operation(page, "predict").locator(".opblock-section-request-body")
    request_body.get_by_role("tab", name="Schema").click()
    request_body.get_by_role("button", name="Expand all").first.click()
    for text in (f"Unit: {markup}", "<i>plan</i>", "<b>pro</b>"):
        expect(request_body).to_contain_text(text)
    expect(page.locator(".info .title")).to_contain_text("<b>name</b>")
    expect(request_body.locator("u, a, img")).to_have_count(0)
