// Elements and words that all pages share. A string only ever becomes a text node.

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value != null) made.setAttribute(name, value);
  }
  return fill(made, children);
}

function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) parent.append(child);
  return parent;
}

const code = (text) => text && element("code", {}, text);
const hint = (...text) => element("p", { class: "faint" }, text);
const section = (title, ...body) => element("section", {}, element("h2", {}, title), body);
const bullets = (items) =>
  items.length > 0 &&
  element(
    "ul",
    {},
    items.map((item) => element("li", {}, item)),
  );
const titled = (title, items) => items.length > 0 && [element("h3", {}, title), bullets(items)];
const options = (labels) => labels.map((label, value) => element("option", { value }, label));

/** Pairs of a label and its content. Those without content are left out. */
function facts(...pairs) {
  const given = pairs.filter(([, ...content]) => content.flat().some(Boolean));
  const item = ([label, ...content]) => [element("dt", {}, label), element("dd", {}, content)];
  return element("dl", {}, given.map(item));
}

function table(headers, rows) {
  const row = (tag) => (cells) =>
    element(
      "tr",
      {},
      cells.map((cell) => element(tag, {}, cell)),
    );
  return element("table", {}, row("th")(headers), rows.map(row("td")));
}

/** `tone` is bad, warn or good. */
function verdict(tone, sentence, ...body) {
  document.title = `tensortap: ${sentence}`;
  const sign = element("span", { class: tone, "aria-hidden": true }, { bad: "✖ ", warn: "? ", good: "✓ " }[tone]);
  return element("section", { class: tone, id: "verdict" }, element("h1", {}, sign, sentence), body);
}

/** A file of an installed package is shown from the package on, and whole under the pointer. */
const filePlace = (path) => path && element("code", { title: path }, path.replace(/^.*\/(site|dist)-packages\//, "…/"));

/** The line of code, and under it its place. */
const sourceLine = (spot) => [spot.code && element("pre", {}, spot.code), spot.source && hint(filePlace(spot.source))];

/** JSON has no NaN or infinity, so they come as words. */
const parsed = (value) => (typeof value === "string" ? { inf: Infinity, "-inf": -Infinity, nan: NaN }[value] : value);

function number(given, digits = 4) {
  const value = parsed(given);
  if (!Number.isFinite(value)) return String(value).replace("inity", "");
  const rounded = Number(value.toPrecision(digits)),
    size = Math.abs(rounded);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
}

function percent(given) {
  const share = parsed(given),
    size = Math.abs(share);
  if (!Number.isFinite(share)) return "NaN or Inf";
  return size >= 1e-4 && size < 1e3 ? `${number(100 * share, size < 0.1 ? 2 : 3)} %` : number(share, 2);
}

const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const moduleName = (path) => (/^[\d.]+$/.test(path) ? `module ${path}` : path || "the code outside any submodule");
const sentence = (text) => (text.endsWith(".") ? text : `${text}.`);
const greatest = (items, size) => items.reduce((best, item) => (size(item) > size(best) ? item : best), items[0]);
