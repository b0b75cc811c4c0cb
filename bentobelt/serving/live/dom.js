// Every text from a user, a model or the server reaches the page through `element`, as a text node.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Leaves what has not changed alone, and with it whatever the reader has selected.
export function show(parent, children) {
  children.forEach((child, index) => {
    const shown = parent.childNodes[index];
    if (!shown) parent.append(child);
    else if (!shown.isEqualNode(child)) shown.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}
