// The images that go with the next message, from a paste or from files.

import { $, element } from "./dom.js";

let attached = []; // their data URLs
let reading = Promise.resolve(); // of those that have been chosen, in order

export function picture(url) {
  return Object.assign(element("img", "picture"), { src: url, alt: "An attached image" });
}

export function attach(urls) {
  attached = [...attached, ...urls];
  draw();
}

// Leaves none.
export async function takeAttached() {
  await reading;
  const taken = attached;
  attached = [];
  draw();
  return taken;
}

export function startAttachments(onError) {
  const add = (files) => {
    const read = () => Promise.all(files.map(asDataUrl)).then(attach);
    reading = reading.then(read).catch(() => onError("That file cannot be read."));
  };
  $("#attach").onclick = () => $("#files").click();
  $("#files").onchange = () => {
    add([...$("#files").files]);
    $("#files").value = "";
  };
  $("#message").onpaste = (event) => {
    const images = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
    // Spreadsheets offer a picture of the cells beside their text, which is what is meant.
    if (!images.length || event.clipboardData.getData("text/rtf")) return;
    event.preventDefault();
    add(images);
  };
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

function draw() {
  const buttons = attached.map((url, index) => {
    const button = Object.assign(element("button", "", picture(url)), { type: "button", title: "Remove this image" });
    button.onclick = () => {
      attached.splice(index, 1);
      draw();
    };
    return button;
  });
  $("#attached").replaceChildren(...buttons);
  $("#attached").hidden = !buttons.length;
}
