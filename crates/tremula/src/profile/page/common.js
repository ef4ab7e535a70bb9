// Elements, formats and charts' frames. Names from the model only ever become text nodes.

const figures = JSON.parse(document.getElementById("figures").textContent);
const estimate = figures.ipu.Ok;

const PASSES = ["forward", "recomputed", "backward", "update", "exchange"];
const PASS_COLOURS = ["blue", "violet", "teal", "amber", "rose"];

/** An element with a class or with properties. A child that is a string is text. */
function el(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const count = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const digits = (x) => (x >= 99.95 ? count(x) : x.toFixed(x >= 9.995 ? 1 : 2));
const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
const opsOf = ({ ops, kernel }) => (ops.length > 60 ? `${ops.slice(0, 59)}…` : ops || kernel);

function scaled(number, base, units) {
  const power = number > 0 ? Math.floor(Math.log(number) / Math.log(base) + 1e-9) : 0;
  const unit = Math.min(Math.max(power, 0), units.length - 1);
  return `${unit ? digits(number / base ** unit) : count(number)} ${units[unit]}`.trim();
}

const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const duration = (seconds) => scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const cycles = (number) => scaled(number, 1000, ["", "k", "M", "G", "T"]);
const giga = (rate) => digits(rate / 1e9);

/** Says where a figure comes from: "measured", "planned" or "estimated". */
const basis = (word) => el("span", `basis ${word}`, word);

function section(id, title, word, tools, ...children) {
  const header = el("header", {}, el("h2", {}, title), basis(word), el("div", "tools", tools));
  return el("section", { id }, header, ...children);
}

/** Buttons of which one is pressed. `choose` is given its index, at first 0. */
function choice(labels, choose) {
  const press = (chosen) => {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    choose(chosen);
  };
  const buttons = labels.map((label, index) => el("button", { onclick: () => press(index) }, label));
  press(0);
  return el("span", "choice", buttons);
}

function painted(element, colour) {
  element.style.background = `var(--${colour})`;
  return element;
}

/** A bar of `parts`, which are {name, value, colour}, on a scale that ends at `whole`. */
function stack(parts, whole = sum(parts.map((part) => part.value))) {
  const piece = ({ name, value, colour }) => {
    const span = painted(el("span", { title: name }), colour);
    span.style.width = `${(100 * value) / whole}%`;
    return span;
  };
  return el("div", "stack", parts.filter((part) => part.value > 0).map(piece));
}

function legend(parts, format) {
  const entry = ({ name, value, colour }) =>
    el("span", {}, painted(el("i", {}), colour), name, format && el("span", "soft", format(value)));
  return el("div", "legend", parts.filter((part) => part.value > 0).map(entry));
}

/** Shows lines of text by the pointer, or nothing if there are none. */
function showTip(event, lines) {
  const tip = document.getElementById("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => el("p", {}, line)));
  const within = (at, extent, room) => (at + extent + 20 > room ? at - extent - 12 : at + 12);
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, within(event.clientX, tip.offsetWidth, innerWidth))}px`;
  tip.style.top = `${Math.max(0, within(event.clientY, tip.offsetHeight, innerHeight))}px`;
}

/** A canvas that `draw(pen, width, colour)` fills at each change of size or theme, and at `redraw`. */
function chart(label, height, draw) {
  const canvas = el("canvas", { role: "img", ariaLabel: label });
  canvas.style.height = `${height}px`;
  canvas.redraw = () => {
    const width = canvas.clientWidth;
    const [pen, style, known] = [canvas.getContext("2d"), getComputedStyle(canvas), {}];
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: `11px ${style.fontFamily}`, textBaseline: "middle" });
    if (width > 0) draw(pen, width, (name) => (known[name] ??= style.getPropertyValue(`--${name}`)));
  };
  canvas.onpointerleave = (event) => showTip(event);
  new ResizeObserver(canvas.redraw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", canvas.redraw);
  return canvas;
}

/** About `wanted` round numbers from `start` to `end`. */
function ticks(start, end, wanted) {
  const rough = (end - start) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(start / step);
  const length = Math.max(Math.floor(end / step) - first + 1, 0) || 0;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

/** Labels an axis of nanoseconds, or of steps, under the plot from `left` to `right`. */
function drawAxis(pen, colour, [left, right, y], [start, end], isTime) {
  const units = [[1e9, " s"], [1e6, " ms"], [1e3, " µs"], [0, " ns"]];
  const [factor, unit] = isTime ? units.find(([least]) => end >= least) : [1, ""];
  for (const tick of ticks(start, end, Math.max(2, (right - left) / 110))) {
    const x = left + ((tick - start) / (end - start)) * (right - left);
    pen.fillStyle = colour("grey");
    pen.fillRect(Math.min(Math.round(x), right - 1), y, 1, 4);
    pen.fillStyle = colour("soft");
    pen.textAlign = x > right - 30 ? "right" : x < left + 10 ? "left" : "center";
    pen.fillText(`${+(tick / (factor || 1)).toPrecision(9)}${tick ? unit : ""}`, x, y + 13);
  }
}
