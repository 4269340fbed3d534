// Prediction views: the probability bar chart, and the panel beside the canvas or the form.

import { postJson } from "./client.js";
import { createElement, drawPixels, formatPercent, getElement, pluralize } from "./dom.js";

const MAX_PANEL_BARS = 10;

// Shows up to `maxBars` classes in class order. More classes are sorted by probability.
export class ProbabilityChart {
  #classes;
  #maxBars;
  #probabilities = null;
  #isExpanded = false;
  #list = createElement("ul", { className: "bars" });
  #toggle = createElement("button", { type: "button", className: "link" });

  constructor(classes, maxBars) {
    this.#classes = classes;
    this.#maxBars = maxBars;
    this.#toggle.addEventListener("click", () => {
      this.#isExpanded = !this.#isExpanded;
      this.render(this.#probabilities);
    });
    this.element = createElement("div", {}, this.#list, this.#toggle);
    this.render(null);
  }

  render(probabilities) {
    this.#probabilities = probabilities;
    const entries = this.#classes.map((name) => [name, probabilities?.[name] ?? 0]);
    const [topClass] = entries.reduce((best, next) => (next[1] > best[1] ? next : best));
    const isCollapsible = entries.length > this.#maxBars;
    if (isCollapsible) entries.sort((left, right) => right[1] - left[1]);
    const visibleEntries = this.#isExpanded ? entries : entries.slice(0, this.#maxBars);

    // Reuse the rows, so that the CSS transition animates their widths.
    const rows = this.#list.children;
    while (rows.length > visibleEntries.length) this.#list.lastChild.remove();
    while (rows.length < visibleEntries.length) this.#list.append(createBarRow());
    visibleEntries.forEach(([name, probability], index) => {
      const [label, track, percentage] = rows[index].children;
      label.textContent = label.title = name;
      track.firstChild.style.width = formatPercent(probability);
      percentage.textContent = probabilities ? formatPercent(probability) : "";
      rows[index].classList.toggle("top-class", probability > 0 && name === topClass);
    });
    this.#list.classList.toggle("expanded", this.#isExpanded);
    this.#toggle.hidden = !isCollapsible || !probabilities;
    this.#toggle.ariaExpanded = this.#isExpanded;
    this.#toggle.textContent = this.#isExpanded
      ? "Show fewer"
      : `Show all ${pluralize(entries.length, "class", "classes")}`;
  }
}

function createBarRow() {
  const track = createElement("span", { className: "track" }, createElement("span"));
  const percentage = createElement("span", { className: "percentage" });
  return createElement("li", {}, createElement("bdi"), track, percentage);
}

// Posts inputs to `path` and shows the latest prediction, or `placeholder` if there is none.
export class PredictionPanel {
  #model;
  #path;
  #placeholder;
  #chart;
  #pendingBody = null;
  #isBusy = false;
  #generation = 0; // Incremented by clear(), to discard the response that is in flight.

  constructor(model, path, placeholder) {
    this.#model = model;
    this.#path = path;
    this.#placeholder = placeholder;
    this.#chart = new ProbabilityChart(model.classes, MAX_PANEL_BARS);
    getElement("chart").append(this.#chart.element);
    if (model.kind === "table") {
      getElement("prediction-title").textContent = `Predicted ${model.target}`;
    }
    getElement("interactive").hidden = false;
    this.clear();
  }

  // At most one request is in flight. A newer `body` replaces one that has not been sent.
  async requestPrediction(body) {
    this.#pendingBody = body;
    if (this.#isBusy) return;
    getElement("prediction").ariaBusy = this.#isBusy = true;
    while (this.#pendingBody) {
      const [requestBody, generation] = [this.#pendingBody, this.#generation];
      this.#pendingBody = null;
      const [prediction, errorMessage] = await postJson(this.#path, requestBody)
        .then((response) => response.json())
        .catch((error) => [null, error.message]);
      if (generation === this.#generation) this.#render(prediction, errorMessage);
    }
    getElement("prediction").ariaBusy = this.#isBusy = false;
  }

  clear(errorMessage) {
    this.#pendingBody = null;
    this.#generation += 1;
    this.#render(null, errorMessage);
  }

  #render(prediction, errorMessage = "") {
    getElement("prediction-error").textContent = errorMessage;
    getElement("label").textContent = prediction?.label ?? "";
    getElement("confidence").textContent = prediction
      ? formatPercent(prediction.probabilities[prediction.label])
      : this.#placeholder;
    this.#chart.render(prediction?.probabilities ?? null);
    const preview = getElement("input-preview");
    preview.hidden = !prediction?.pixels;
    if (prediction?.pixels) {
      drawPixels(preview.querySelector("canvas"), prediction.pixels, this.#model.pixel_max);
    }
  }
}
