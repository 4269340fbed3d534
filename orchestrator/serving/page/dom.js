// DOM construction and text formatting. Strings become text nodes and are never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createTable(headers, rows) {
  const createRow = (tag, cells) =>
    createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  const head = createElement("thead", {}, createRow("th", headers));
  const body = createElement("tbody", {}, ...rows.map((cells) => createRow("td", cells)));
  return createElement("table", {}, head, body);
}

// Draws `rows` of grayscale values, from 0 to `pixelMax`, and returns `canvas`.
export function drawPixels(canvas, rows, pixelMax) {
  const image = new ImageData(rows[0].length, rows.length);
  rows.flat().forEach((value, index) => {
    const gray = (255 * value) / pixelMax;
    image.data.set([gray, gray, gray, 255], 4 * index);
  });
  canvas.width = image.width;
  canvas.height = image.height;
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

export const pluralize = (count, noun, plural = `${noun}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
