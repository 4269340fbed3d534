// File uploads by drop, paste or file picker. Each file is sent in a separate request, so that an
// invalid file does not fail the others.

import { uploadFile } from "./client.js";
import { createElement, createTable, drawPixels, formatPercent, getElement, pluralize } from "./dom.js";
import { ProbabilityChart } from "./prediction.js";

const MAX_CARD_BARS = 5;
const MAX_TABLE_ROWS = 100;
const IMAGE_FORMATS = "JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF";
const PROMPTS_AND_FORMATS = {
  digit: ["Or drop images of digits here, or select files", IMAGE_FORMATS],
  photo: ["Drop or paste images here, or select files", IMAGE_FORMATS],
  table: ["Or drop a table here, or select a file", "CSV, Excel or Parquet, with the same columns"],
  numbers: ["Or drop a file of samples here, or select a file", "CNTK text"],
};
// The header ends at the first line break outside quotes.
const CSV_HEADER_PATTERN = /^("[^"]*"|[^"\n])*\n/;
const BYTE_ORDER_MARK = "\ufeff"; // Excel needs it to detect UTF-8.

export function initUploads(model) {
  const normalizeCheckbox = getElement("normalize-digits").querySelector("input");
  const [results, progress] = [getElement("results"), getElement("progress")];
  let currentBatch = { files: [], succeededFiles: [] };

  const selectEndpoint = (file) =>
    model.kind === "digit" && normalizeCheckbox.checked && isImage(file) ? "digit" : "predict";

  async function predictFiles(files) {
    if (!files.length) return;
    const batch = (currentBatch = { files, succeededFiles: [] });
    const total = pluralize(files.length, "file");
    for (const image of results.querySelectorAll("img")) URL.revokeObjectURL(image.src);
    results.replaceChildren();
    getElement("download").hidden = true;
    for (const [index, file] of files.entries()) {
      progress.textContent = `Processing ${index + 1} of ${total}…`;
      const card = createElement("article", { className: "card" }, createElement("h3", {}, file.name));
      try {
        card.append(...(await predictFile(file, selectEndpoint(file), model)));
        // Copy a table, because the user may overwrite the file before downloading the CSV.
        batch.succeededFiles.push(isImage(file) ? file : new File([await file.arrayBuffer()], file.name));
      } catch (error) {
        card.append(createElement("p", { className: "error", role: "alert" }, error.message));
      }
      if (batch !== currentBatch) return;
      results.append(card);
      if (index === 0) card.scrollIntoView({ block: "nearest" });
    }
    progress.textContent = `Processed ${batch.succeededFiles.length} of ${total}.`;
    getElement("download").hidden = !batch.succeededFiles.length;
  }

  async function downloadCsv() {
    const parts = [];
    for (const file of currentBatch.succeededFiles) {
      const response = await uploadFile(`${selectEndpoint(file)}?format=csv`, file);
      const text = await response.text();
      parts.push(parts.length ? text.replace(CSV_HEADER_PATTERN, "") : text);
    }
    const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, ...parts], { type: "text/csv" }));
    createElement("a", { href, download: "predictions.csv" }).click();
  }

  getElement("file-input").addEventListener("change", ({ target }) => {
    predictFiles([...target.files]);
    target.value = ""; // Otherwise, selecting the same file again fires no event.
  });
  document.addEventListener("paste", (event) => {
    if (!event.target.form) predictFiles([...event.clipboardData.files]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      getElement("drop-zone").classList.toggle("drag-over", type === "dragover");
      if (type === "drop") predictFiles([...event.dataTransfer.files]);
    });
  }
  normalizeCheckbox.addEventListener("change", () => predictFiles(currentBatch.files));
  getElement("download").addEventListener("click", () =>
    downloadCsv().catch((error) => (progress.textContent = error.message)),
  );
  const [prompt, formats] = PROMPTS_AND_FORMATS[model.kind];
  getElement("upload-prompt").textContent = prompt;
  getElement("upload-formats").textContent = formats;
  getElement("normalize-digits").hidden = model.kind !== "digit";
  getElement("uploads").hidden = false;
}

const isImage = (file) => file.type.startsWith("image/");

// Uploads `file` to `path` and returns the elements that show its predictions.
async function predictFile(file, path, model) {
  const maxBytes = model.limits.upload_bytes;
  if (file.size > maxBytes) throw new Error(`The file exceeds the limit of ${maxBytes / 1e6} MB.`);
  const response = await uploadFile(path, file);
  const predictions = await response.json();
  const warnings = JSON.parse(response.headers.get("Orchestrator-Notes") ?? "[]");
  const isTable = !isImage(file) && /:\d+$/.test(predictions[0].input); // FILE:ROW
  return isTable
    ? renderTablePredictions(predictions, warnings)
    : renderImagePrediction(file, predictions[0], model);
}

function renderImagePrediction(file, prediction, model) {
  const image = createElement("img", { src: URL.createObjectURL(file), alt: "", loading: "lazy" });
  image.addEventListener("error", () => image.remove()); // The server decodes more formats.
  const thumbnails = createElement("div", { className: "thumbnails" }, image);
  if (prediction.pixels) {
    thumbnails.append(drawPixels(createElement("canvas"), prediction.pixels, model.pixel_max));
  }
  const chart = new ProbabilityChart(model.classes, MAX_CARD_BARS);
  chart.render(prediction.probabilities);
  return [thumbnails, createElement("p", { className: "label" }, prediction.label), chart.element];
}

function renderTablePredictions(predictions, warnings) {
  const rows = predictions
    .slice(0, MAX_TABLE_ROWS)
    .map(({ label, probabilities }, index) => [`${index + 1}`, label, formatPercent(probabilities[label])]);
  const suffix = predictions.length > MAX_TABLE_ROWS ? `; the first ${MAX_TABLE_ROWS} are shown` : "";
  const messages = [`${pluralize(predictions.length, "row")}${suffix}.`, ...warnings];
  const table = createTable(["Row", "Class", "Probability"], rows);
  return [
    ...messages.map((message) => createElement("p", { className: "muted" }, message)),
    createElement("div", { className: "rows", tabIndex: 0 }, table),
  ];
}
