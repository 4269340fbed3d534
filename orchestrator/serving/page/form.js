// The input form: one control per table column, or one text area for unnamed numeric features.

import { createElement, getElement, pluralize } from "./dom.js";
import { PredictionPanel } from "./prediction.js";

const MAX_SELECT_OPTIONS = 30;
const INPUT_TYPES = { number: "number", date: "date", datetime: "datetime-local" };

const getDisplayScale = (column) => (column.is_percent ? 100 : 1);

export function initForm(model) {
  const form = getElement("form");
  const panel = new PredictionPanel(model, "predict", "Fill in the form.");
  const readSample =
    model.kind === "table" ? addColumnFields(model.columns) : addFeatureField(model.shape);

  function predictSample(event) {
    const invalidControl = [...form.elements].find((control) => control.validity.badInput);
    if (!invalidControl) return panel.requestPrediction({ inputs: [readSample()] });
    const errorMessage = `Complete ${invalidControl.labels[0].textContent}, or leave it empty.`;
    panel.clear(event.type === "submit" ? errorMessage : "");
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    predictSample(event);
  });
  if (model.kind === "table") form.addEventListener("input", predictSample);
  form.addEventListener("reset", () => panel.clear());
  getElement("form-section").hidden = false;
}

// Adds a field for each of `columns`, and returns a function that reads them as one row.
function addColumnFields(columns) {
  const controls = columns.map((column, index) => {
    const unit = column.is_percent ? "%" : column.unit;
    const title = unit ? `${column.name} (${unit})` : column.name;
    return addField(title, createControl(column, index), index);
  });
  const readCell = ({ value, type }, column) =>
    value === "" ? null : type === "number" ? value / getDisplayScale(column) : value;
  return () =>
    Object.fromEntries(columns.map((column, index) => [column.name, readCell(controls[index], column)]));
}

function createControl(column, index) {
  if (column.kind !== "category") {
    const placeholder =
      column.kind === "number" ? `mean ${+(column.example * getDisplayScale(column)).toPrecision(4)}` : "";
    return createElement("input", { type: INPUT_TYPES[column.kind], step: "any", placeholder });
  }
  const options = column.values.map((value) => new Option(value, value));
  if (options.length <= MAX_SELECT_OPTIONS && !column.has_others) {
    return createElement("select", {}, new Option("(empty)", ""), ...options);
  }
  const input = createElement("input", { type: "text", placeholder: "type or select" });
  input.setAttribute("list", `values-${index}`);
  getElement("form").append(createElement("datalist", { id: `values-${index}` }, ...options));
  return input;
}

// Adds one text area for a sample of `shape`, and returns a function that reads its numbers.
function addFeatureField(shape) {
  const featureCount = shape.reduce((product, size) => product * size);
  const textArea = addField(pluralize(featureCount, "number"), createElement("textarea", { rows: 6 }), 0);
  getElement("form-hint").textContent = "Separate the numbers with spaces or commas.";
  return () => textArea.value.split(/[\s,;]+/).filter(Boolean).map(Number);
}

function addField(title, control, index) {
  control.id = `field-${index}`;
  const label = createElement("label", { htmlFor: control.id }, title);
  getElement("fields").append(createElement("div", {}, label, control));
  return control;
}
