// The table of models, and the choice of one.

import { $, element, show } from "./dom.js";
import { getJson } from "./server.js";

let chatModels = [];
let askedFor = ""; // the list of models that `chatModels` is of

export async function showModels(listing) {
  show($("#models tbody"), listing.models.flatMap(rows));
  const devices = listing.devices.map((each) => `${each.name}: ${inWords(each.free_bytes)} free of ${inWords(each.total_bytes)}`);
  $("#devices").textContent = devices.join(", ");
  const names = listing.models.flatMap((model) => [model.name, ...model.adapters]);
  const current = JSON.stringify([listing.run, names]);
  if (current !== askedFor && !listing.loading) {
    chatModels = await fetchChatModels();
    askedFor = current;
  }
  offer(names);
  $("#chat").hidden = !chatModels.includes($("#model").value);
}

// The model itself, if an adapter of it is chosen.
export function chosenModel(listing) {
  const name = $("#model").value;
  return listing.models.find((model) => model.name === name || model.adapters.includes(name));
}

async function fetchChatModels() {
  try {
    const cards = (await getJson("v1/models")).data ?? [];
    return cards.filter((card) => card.routes?.includes("/v1/chat/completions")).map((card) => card.id);
  } catch (error) {
    if (error.status === 404) return []; // the service has no such routes
    throw error;
  }
}

function offer(names) {
  const select = $("#model");
  const chosen = select.value;
  show(select, names.map((name) => new Option(name, name)));
  select.value = names.includes(chosen) ? chosen : names[0];
}

function rows(model) {
  const state = [model.state, model.on_demand && "on demand", model.version > 1 && `version ${model.version}`];
  const requests = model.waiting ? `${model.running}, and ${model.waiting} waiting` : `${model.running}`;
  const memory = model.memory_bytes ? inWords(model.memory_bytes) : "";
  return [
    row("", model.name, state.filter(Boolean).join(", "), memory, model.precision ?? "", requests),
    ...model.adapters.map((name) => row("adapter", name, "adapter")),
  ];
}

function row(className, ...cells) {
  return element("tr", className, ...cells.map((cell) => element("td", "", cell)));
}

function inWords(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return `${Number((Math.max(0, bytes) / 1e6).toPrecision(3))} MB`;
}
