// Builds elements from data, and updates the page in place. Strings only ever become text nodes.

import { withLocalTimes } from "./format.js";

const SVG_TAGS = new Set(["svg", "rect", "line"]);

export const byId = (id) => document.getElementById(id);

// Attributes and children that are null, undefined or false are left out.
export function h(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(isGiven));
  return element;
}

// Shows what the monitor puts in backticks as code.
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : withLocalTimes(part)));

const isGiven = (value) => value !== null && value !== undefined && value !== false;

// Makes `children` the content of `parent`. What has not changed is left alone, so a refresh keeps
// the focus, the selection and the scroll position.
export function render(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  const wanted = focused && identity(focused);
  patchChildren(parent, h("div", {}, children));
  if (!focused || (focused.isConnected && identity(focused) === wanted)) return;
  // It has moved or gone, so its like takes the focus, or else what is nearest.
  const controls = [...parent.querySelectorAll("button, [tabindex]")];
  const heir = controls.find((control) => identity(control) === wanted) ?? (focused.isConnected ? focused : controls[0]);
  heir?.focus({ preventScroll: true });
}

const identity = ({ nodeName, dataset }) => nodeName + JSON.stringify(dataset);

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) !== undefined && !keys.has(keyOf(old))) old.remove();
  }
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index] ?? null;
    if (old?.nodeName === node.nodeName && keyOf(old) === keyOf(node)) patch(old, node);
    else parent.insertBefore(node, old);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(old, model) {
  if (old.isEqualNode(model)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = model.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!model.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) old.setAttribute(name, value);
  patchChildren(old, model);
}

// `choices` are pairs of a value and its label. The chosen value is offered even if it is not there.
export function renderSelect(select, choices, chosen) {
  const all = choices.some(([value]) => value === chosen) ? choices : [...choices, [chosen, chosen]];
  render(select, all.map(([value, label]) => h("option", { value }, label)));
  if (select.value !== chosen) select.value = chosen;
}
