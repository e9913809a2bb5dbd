// Building the page. A string only ever becomes a text node or an attribute's value, so users' text stays text.
"use strict";

const byId = (id) => document.getElementById(id);

function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

// Pairs of a label and what it labels; a pair with nothing to say is left out.
function facts(pairs) {
  return el("dl", {}, pairs.filter(([, value]) => value).map(([label, value]) => [el("dt", {}, label), el("dd", {}, value)]));
}

function commandBox(command) {
  const code = el("code", {}, command);
  const button = el("button", { onclick: copy }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      // Browsers keep the clipboard from a page that a cluster serves over plain HTTP.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }
  return el("div", { class: "command" }, code, button);
}

// A link to a file in the sweep's folder, which holds when the folder moves. A path outside it stays text.
function fileLink(path, text = path) {
  const code = el("code", {}, text);
  return path.startsWith("/") ? code : el("a", { href: path.split("/").map(encodeURIComponent).join("/") }, code);
}

const joined = (items, between) => items.flatMap((item, place) => (place ? [between, item] : [item]));

const unfolded = new Set();

// `id` tells it from others. What the reader has opened stays open when it is drawn again.
function folded(summary, text, id) {
  const onclick = ({ currentTarget }) => unfolded[currentTarget.parentElement.open ? "delete" : "add"](id);
  return text && el("details", { open: unfolded.has(id) ? "" : null }, el("summary", { onclick }, summary), el("pre", {}, text));
}
