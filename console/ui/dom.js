// Makes elements. A string is only ever a text node or an attribute's value, never markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element @param {Attributes} attributes A function listens, as `onclick` does.
 * @param {Child[]} children
 */
function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag @param {Attributes} attributes @param {...Child} children
 */
export function h(tag, attributes = {}, ...children) {
  return dress(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag @param {Attributes} attributes @param {...Child} children
 */
export function svg(tag, attributes = {}, ...children) {
  return dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {Element} element @param {...Child} children */
export function fill(element, ...children) {
  const present = children.filter((child) => child || child === 0);
  element.replaceChildren(...present.map((child) => (child instanceof Node ? child : `${child}`)));
}

/** @param {Element} element */
export function controlsIn(element) {
  return [.../** @type {NodeListOf<HTMLElement>} */ (element.querySelectorAll("a, button"))];
}

/**
 * As `fill`, for what is redrawn live: it leaves alone what is unchanged or at work, and keeps the
 * focus in its place. Old listeners may therefore stay, so they must rely only on what is shown.
 * @param {Element} element @param {...Child} children
 */
export function update(element, ...children) {
  const fresh = /** @type {Element} */ (element.cloneNode());
  fill(fresh, ...children);
  if (fresh.isEqualNode(element) || element.querySelector("[aria-busy]")) return;
  const count = fresh.childNodes.length;
  const focused = controlsIn(element).findIndex((control) => control.matches(":focus"));
  const olds = [...element.childNodes];
  for (const [index, node] of [...fresh.childNodes].entries()) {
    if (!olds[index]) element.append(node);
    else if (!olds[index].isEqualNode(node)) olds[index].replaceWith(node);
  }
  for (const old of olds.slice(count)) old.remove();
  controlsIn(element)[focused]?.focus();
}
