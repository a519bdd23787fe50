// Builds and updates elements. Text only ever becomes a text node, so it cannot become markup.

export const byId = (id) => document.getElementById(id);

// h("td.number", {title: "..."}, "text", child, [more]). Children that are null or false are left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) setAttribute(element, name, value);
  }
  element.classList.add(...classes.filter(Boolean));
  if (!element.className) element.removeAttribute("class");
  element.append(...present(rest));
  return element;
}

// Makes the children of `parent` look like `children`, keeping the nodes that are there, and with
// them the focus and the selection. A node with a `data-key` only ever stands for that key.
export function render(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, [...h("div", children).childNodes]);
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

// Columns are [heading, class, hint]. On a narrow screen each cell shows its own heading.
export function table(label, columns, rows) {
  const headings = columns.map(([heading, kind, hint]) =>
    h("th", { scope: "col", class: kind, title: hint }, heading),
  );
  const body = rows.map(({ key, kind, cells }) =>
    h("tr", { "data-key": key, class: kind },
      cells.map((cell, index) => {
        const [heading, cellKind] = columns[index];
        if (index === 0) return h("th", { scope: "row" }, cell);
        return h("td", { class: cellKind, "data-label": heading }, cell);
      }),
    ),
  );
  return h("table", { "aria-label": label }, h("thead", h("tr", headings)), h("tbody", body));
}

// Each level has its own shape, so that it can be read without colour.
export const mark = (level) => h(`i.mark.${level}`, { "aria-hidden": "true" });

export const flagged = (level, text) => h(`span.flag.${level}`, mark(level), text);

export function showMore(key, total, shown, isExpanded) {
  if (total <= shown) return null;
  const attributes = {
    type: "button",
    "data-action": "expand",
    "data-key": key,
    "aria-expanded": String(isExpanded),
  };
  return h("button.more", attributes, isExpanded ? "Show fewer" : `Show all ${total}`);
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

function setAttribute(element, name, value) {
  // The content security policy forbids style attributes, but not the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function patchChildren(parent, wanted) {
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `#${index}`}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const nodes = wanted.map((node, index) => {
    const kept = old.get(keyOf(node, index));
    old.delete(keyOf(node, index));
    return kept ? patch(kept, node) : node;
  });
  const staying = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!staying.has(node)) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  }
  patchChildren(node, [...wanted.childNodes]);
  return node;
}
