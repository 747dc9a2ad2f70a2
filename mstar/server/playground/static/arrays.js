// Showing an array of floats, such as a robot's actions or a clip's latents.

import { el } from "./dom.js";

const MOST_CELLS = 256;
const FIRST_VALUES = 8;
const MOST_TICKS = 6;
// What the rows and columns of an output stand for.
const AXES = { action: ["Step", "Action dimension"], video: ["Token", "Feature"] };

const short = (value) => Number(value.toPrecision(4));

function fromHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31 && fraction) return NaN;
  const size = exponent ? 2 ** (exponent - 15) * (1 + fraction) : 2 ** -14 * fraction;
  return (bits >> 15 ? -1 : 1) * (exponent === 31 ? Infinity : size);
}

/** The last axis runs across. A large array is sampled evenly. */
function heatMap(values, columns, largest) {
  const rows = values.length / columns;
  const [width, height] = [columns, rows].map((size) => Math.min(size, MOST_CELLS));
  const picture = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const value = values[Math.floor((y * rows) / height) * columns + Math.floor((x * columns) / width)];
      const colour = value < 0 ? [60, 120, 240] : [235, 110, 40];
      picture.data.set([...colour, (255 * Math.abs(value)) / largest], 4 * (y * width + x));
    }
  }
  const label = "Heat map: blue is negative and orange is positive";
  const canvas = el("canvas", { width, height, role: "img", "aria-label": label, title: label });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}

/** Round indices below `size`, each at the middle of its cell. */
function axis(direction, size) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(size / MOST_TICKS)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((step) => size <= step * MOST_TICKS);
  const ticks = Array.from({ length: Math.ceil(size / step) }, (_, index) => {
    const tick = el("span", {}, String(index * step));
    tick.style[direction === "rows" ? "top" : "left"] = `${(100 * (index * step + 0.5)) / size}%`;
    return tick;
  });
  const element = el("div", { class: `ticks ${direction}` }, ticks);
  if (direction === "rows") element.style.width = `${ticks.at(-1).textContent.length + 0.5}ch`;
  return element;
}

function plot(modality, values, shape, largest) {
  const columns = shape.at(-1) ?? 1;
  const [down, across] = shape.length < 2 ? ["Row", "Index"] : (AXES[modality] ?? ["Row", "Column"]);
  return el(
    "div",
    { class: "plot" },
    el("span", { class: "title rows" }, down),
    axis("rows", values.length / columns),
    heatMap(values, columns, largest),
    axis("columns", columns),
    el("span", { class: "title columns" }, across),
    el("p", { class: "scale" }, String(short(-largest)), el("i"), String(short(largest))),
  );
}

export function arrayFigure(modality, bytes, { shape, dtype }) {
  const values =
    dtype === "float16"
      ? Float32Array.from(new Uint16Array(bytes.buffer), fromHalf)
      : new Float32Array(bytes.buffer);
  const title = `${modality}: ${dtype} [${shape.join(", ")}]`;
  if (!values.length) return el("figure", {}, el("figcaption", {}, title));
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const first = Array.from(values.subarray(0, FIRST_VALUES), short).join(", ");
  return el(
    "figure",
    {},
    el("figcaption", {}, `${title}, from ${short(low)} to ${short(high)}`),
    plot(modality, values, shape, Math.max(-low, high)),
    el("code", {}, values.length > FIRST_VALUES ? `${first}, …` : first),
  );
}
