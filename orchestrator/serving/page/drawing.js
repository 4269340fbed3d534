// The drawing canvas. It posts strokes as lists of points, and the server rasterizes them.

import { getElement } from "./dom.js";
import { PredictionPanel } from "./prediction.js";

// Lengths are in canvas pixels.
const PEN_WIDTH = 22;
const MIN_POINT_DISTANCE = 3;
const MAX_DOT_RADIUS = 12;
const KEYBOARD_STEP = 40;
const KEYBOARD = "keyboard";
const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

export function initDrawing(model) {
  const canvas = getElement("canvas");
  const context = canvas.getContext("2d");
  const panel = new PredictionPanel(model, "digit", "Any size, anywhere on the canvas.");
  const strokes = [];
  let activeInput = null; // A pointer ID or KEYBOARD during a stroke.
  let keyboardCursor = null;

  function renderCanvas() {
    context.reset();
    const strokeStyle = getComputedStyle(canvas).color;
    Object.assign(context, { strokeStyle, lineCap: "round", lineJoin: "round" });
    context.lineWidth = PEN_WIDTH;
    for (const stroke of strokes) {
      context.moveTo(stroke[0][0] - 0.1, stroke[0][1]); // A zero-length path is not drawn.
      for (const point of stroke) context.lineTo(...point);
    }
    context.stroke();
    if (keyboardCursor) {
      context.lineWidth = 4;
      context.beginPath();
      context.arc(...keyboardCursor, PEN_WIDTH, 0, 2 * Math.PI);
      context.stroke();
    }
  }

  function handleStrokesChanged() {
    renderCanvas();
    const lines = strokes.filter((stroke) => !isDot(stroke));
    if (lines.length) panel.requestPrediction({ strokes: lines });
    else panel.clear();
  }

  function beginStroke(input, point) {
    activeInput = input;
    strokes.push([point]);
    renderCanvas();
  }

  function extendStroke(points) {
    const stroke = strokes.at(-1);
    for (const point of points) {
      if (computeDistance(point, stroke.at(-1)) >= MIN_POINT_DISTANCE) stroke.push(point);
    }
    handleStrokesChanged();
  }

  function truncateStrokes(count) {
    activeInput = null;
    strokes.length = Math.max(0, count);
    handleStrokesChanged();
  }

  function toCanvasPoint({ clientX, clientY }) {
    const box = canvas.getBoundingClientRect();
    const scale = canvas.width / box.width;
    return clampPoint([(clientX - box.left) * scale, (clientY - box.top) * scale]);
  }

  function clampPoint(point) {
    return point.map((value) => Math.round(Math.min(Math.max(value, 0), canvas.width)));
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !event.isPrimary) return;
    canvas.setPointerCapture(event.pointerId);
    keyboardCursor = null;
    beginStroke(event.pointerId, toCanvasPoint(event));
  });
  canvas.addEventListener("pointermove", (event) => {
    if (activeInput !== event.pointerId) return;
    // getCoalescedEvents exists only in secure contexts: localhost and HTTPS.
    extendStroke([...(event.getCoalescedEvents?.() ?? []), event].map(toCanvasPoint));
  });
  canvas.addEventListener("lostpointercapture", (event) => {
    if (activeInput === event.pointerId) activeInput = null;
  });
  canvas.addEventListener("keydown", (event) => {
    const direction = ARROW_DIRECTIONS[event.key];
    if (["Delete", "Backspace", "Escape"].includes(event.key)) return truncateStrokes(0);
    if ((!direction && event.key !== " ") || event.altKey || event.metaKey) return;
    event.preventDefault();
    keyboardCursor ??= [canvas.width / 2, canvas.height / 4];
    if (direction) {
      const moved = keyboardCursor.map((value, axis) => value + KEYBOARD_STEP * direction[axis]);
      keyboardCursor = clampPoint(moved);
      if (activeInput === KEYBOARD) extendStroke([keyboardCursor]);
    } else if (activeInput === KEYBOARD) {
      activeInput = null;
    } else {
      beginStroke(KEYBOARD, keyboardCursor);
    }
    renderCanvas();
  });
  getElement("clear").addEventListener("click", () => truncateStrokes(0));
  getElement("undo").addEventListener("click", () => truncateStrokes(strokes.length - 1));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", renderCanvas);
  getElement("drawing").hidden = false;
}

const computeDistance = ([x1, y1], [x2, y2]) => Math.hypot(x1 - x2, y1 - y2);

const isDot = (stroke) =>
  stroke.every((point) => computeDistance(point, stroke[0]) <= MAX_DOT_RADIUS);
