// Makes an element like a fresh copy of it by changing only what differs, so that scrolling, focus,
// a selection and open parts stay. A child that comes and goes before others needs a `data-key`.
export function patch(element, fresh) {
  const wanted = children(fresh);
  const keys = new Set(wanted.map(keyOf));
  const present = [];
  for (const node of children(element)) {
    if (keys.has(keyOf(node))) present.push(node);
    else node.remove();
  }
  for (const node of wanted) {
    if (present.length && keyOf(present[0]) === keyOf(node)) update(present.shift(), node);
    else element.insertBefore(node, present[0] ?? null);
  }
  for (const node of present) node.remove();
}

function update(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data && !holdsEndOfSelection(node)) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, fresh);
}

function children(element) {
  return [...element.childNodes].filter((node) => node.data?.trim() !== "");
}

function keyOf(node) {
  return `${node.nodeName} ${node.dataset?.key}`;
}

function holdsEndOfSelection(node) {
  const { isCollapsed, anchorNode, focusNode } = getSelection();
  return !isCollapsed && (node === anchorNode || node === focusNode);
}
