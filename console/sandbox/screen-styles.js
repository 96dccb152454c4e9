// xterm.js writes <style> elements and style attributes, which the content security policy forbids,
// and has no option not to. This sends both through the CSS object model, which only a script can
// reach, so that the policy need not be loosened.

const TAG = "screen-style";

/** Stands in for a <style>. */
class ScreenStyle extends HTMLElement {
  #sheet = new CSSStyleSheet();

  /** @param {string} rules */
  set textContent(rules) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback() {
    document.adoptedStyleSheets.push(this.#sheet);
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((it) => it !== this.#sheet);
  }
}

/** @this {HTMLElement} @param {string} name @param {string} value */
function setAttribute(name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

export function styleThroughObjectModel() {
  if (customElements.get(TAG)) return;
  customElements.define(TAG, ScreenStyle);
  // On the document itself: xterm.js ignores its `documentOverride` for one of its styles.
  const create = document.createElement.bind(document);
  document.createElement = (/** @type {string} */ tag) => {
    const element = create(tag === "style" ? TAG : tag);
    if (tag === "span") element.setAttribute = setAttribute;
    return element;
  };
}
