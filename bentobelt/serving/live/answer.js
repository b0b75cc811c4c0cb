// An answer's text as elements. Only code is set apart: links, images and HTML stay text.

import { element } from "./dom.js";

const FENCE = /^\s*(`{3,}|~{3,})([^`]*)$/;

export function render(text) {
  return blocks(text).map(({ fence, lines }) => {
    if (fence) return element("pre", "", element("code", "", lines.join("\n")));
    return element("p", "text", ...withInlineCode(lines.join("\n").replace(/^\n+|\n+$/g, "")));
  });
}

// A block of code that has not ended yet runs to the end of the text.
function blocks(text) {
  const found = [{ fence: null, lines: [] }];
  for (const line of text.split(/\r?\n/)) {
    const current = found.at(-1);
    const [, fence, language] = line.match(FENCE) ?? [];
    if (fence && !current.fence) {
      found.push({ fence, lines: [] });
    } else if (fence?.startsWith(current.fence) && !language.trim()) {
      found.push({ fence: null, lines: [] });
    } else {
      current.lines.push(line);
    }
  }
  return found.filter((block) => block.fence || block.lines.join("").trim());
}

function withInlineCode(text) {
  return text.split(/`([^`\n]+)`/).map((piece, index) => (index % 2 ? element("code", "", piece) : piece));
}
