// Builds and updates the page. Strings only ever become text nodes and attribute values, never markup.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const PROPERTIES = [
  "checked",
  "onclick",
  "onchange",
  "oninput",
  "onsubmit",
  "onkeydown",
  "onpointermove",
  "onpointerleave",
  "onblur",
];

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child !== undefined && child !== null && child !== false)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));

/** Makes an element from "tag.class.class", optional attributes, and children. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (PROPERTIES.includes(name)) element[name] = value;
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(rest));
  return element;
}

function update(old, fresh) {
  // A row that now stands for something else is replaced, so that the focus never slips to another record's button.
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) return old.replaceWith(fresh);
  if (old instanceof Text) return old.data === fresh.data || (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of PROPERTIES) if (name in fresh) old[name] = fresh[name];
  render(old, [...fresh.childNodes]);
}

/** Changes only what differs, which keeps the focus, typed text and selections through live updates. */
export function render(parent, ...children) {
  const fresh = nodes(children);
  const old = [...parent.childNodes];
  fresh.forEach((node, index) => (old[index] ? update(old[index], node) : parent.append(node)));
  old.slice(fresh.length).forEach((node) => node.remove());
}
