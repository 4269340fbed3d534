// The entry point. It fetches GET /model and initializes the sections for that kind of model.

import { sendRequest } from "./client.js";
import { getElement, pluralize } from "./dom.js";
import { initDrawing } from "./drawing.js";
import { initForm } from "./form.js";
import { initUploads } from "./uploads.js";

function describeInput({ kind, shape, columns }) {
  if (kind === "table") return pluralize(columns.length, "column");
  if (kind === "numbers") return `${shape.join("×")} numbers`;
  return `${shape[2]}×${shape[1]} ${shape[0] === 1 ? "grayscale" : "color"} images`;
}

try {
  const model = await (await sendRequest("model")).json();
  const classCount = pluralize(model.classes.length, "class", "classes");
  document.title = `${model.name} · orchestrator`;
  getElement("name").textContent = model.name;
  getElement("summary").textContent = `${classCount}; input: ${describeInput(model)}`;
  if (model.kind === "digit") initDrawing(model);
  else if (model.kind !== "photo") initForm(model);
  initUploads(model);
} catch (error) {
  getElement("page-error").textContent = error.message;
}
