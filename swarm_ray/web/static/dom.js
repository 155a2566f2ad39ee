// DOM construction and number formatting. Text is inserted only as text nodes, never as HTML.

const $ = (selector) => document.querySelector(selector);

function createElement(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes ?? {})) setAttribute(element, key, value);
  for (const child of flattenChildren(children)) element.append(child);
  return element;
}

function setAttribute(element, key, value) {
  // The content security policy allows styles only through the object model.
  if (key === "style") element.style.cssText = value;
  else if (value != null) element.setAttribute(key, value);
}

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Replace the children of `parent`, patching only the differences to preserve focus, selection and scrolling. */
function renderChildren(parent, ...children) {
  const updated = flattenChildren(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const existing = [...parent.childNodes];
  updated.forEach((node, index) => (existing[index] ? patchNode(existing[index], node) : parent.append(node)));
  for (const node of existing.slice(updated.length)) node.remove();
}

function patchNode(existing, updated) {
  if (existing.isEqualNode(updated)) return;
  if (
    existing instanceof Text ||
    existing.nodeName !== updated.nodeName ||
    existing.dataset.key !== updated.dataset.key
  ) {
    return existing.replaceWith(updated);
  }
  for (const name of existing.getAttributeNames())
    if (name !== "open" && !updated.hasAttribute(name)) existing.removeAttribute(name);
  for (const { name, value } of updated.attributes) if (name !== "open") setAttribute(existing, name, value);
  renderChildren(existing, [...updated.childNodes]);
}

/** Return a button that sets `ui[field]` to `value`. */
const createToggleButton = (field, value, ...label) =>
  createElement(
    "button",
    { "data-field": field, "data-value": value, "aria-pressed": ui[field] === String(value) },
    label,
  );

const createTaskLink = (name) =>
  createElement(`button.link.key.${tasks.get(name)?.status ?? "pending"}`, { "data-task": name, title: name }, name);

const createEmptyState = (text) => createElement("p.empty", null, text);

const createWarning = (text) => text && createElement("p.callout.prose.paused", null, text);

const createCollapsible = (open, heading, body) =>
  body
    ? createElement("details.block", { open: open ? "" : null }, createElement("summary", null, heading), body)
    : createElement("div.block", null, createElement("div", null, heading));

/** Return a definition list of `facts`, each a label followed by its values. One with no value is omitted. */
const createFactList = (facts) =>
  createElement(
    "dl.facts",
    null,
    facts.map(
      ([label, ...values]) =>
        flattenChildren(values).length > 0 && [createElement("dt", null, label), createElement("dd", null, values)],
    ),
  );

const createCodeFacts = (valuesByLabel) =>
  Object.entries(valuesByLabel).map(([label, values]) => [
    label,
    values.map((text) => createElement("code", null, text)),
  ]);

function createTable(columns, rows) {
  const createRow = (tag, cells) =>
    createElement(
      "tr",
      null,
      cells.map((cell) => createElement(tag, null, cell)),
    );
  return createElement(
    "table",
    null,
    createElement("thead", null, createRow("th", columns)),
    createElement(
      "tbody",
      null,
      rows.map((cells) => createRow("td", cells)),
    ),
  );
}

const formatInteger = new Intl.NumberFormat("en").format;
const formatCompactNumber = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatDollars = (usd) => `$${usd.toFixed(usd && usd < 0.1 ? 4 : 2)}`;
const joinWithDots = (...parts) => parts.filter(Boolean).join(" · ");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function formatDuration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))}ms`;
  if (seconds < 10) return `${+seconds.toFixed(1)}s`;
  const rounded = Math.round(seconds);
  const [hours, minutes] = [Math.floor(rounded / 3600), Math.floor(rounded / 60) % 60];
  if (hours) return `${hours}h ${minutes}m`.replace(" 0m", "");
  return minutes ? `${minutes}m ${rounded % 60}s`.replace(" 0s", "") : `${rounded}s`;
}
