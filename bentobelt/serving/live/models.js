// The table of models, and the choice of one.

import { $, element, show } from "./dom.js";
import { getJson } from "./server.js";

let chatModels = [];
let askedFor = ""; // the list of models that `chatModels` is of

// A model that has gone stays chosen if there is a conversation with it, which must not pass to another unasked.
export async function showModels(listing, hasConversation) {
  show($("#models tbody"), listing.models.flatMap(rows));
  const devices = listing.devices.map((each) => `${each.name}: ${inWords(each.free_bytes)} free of ${inWords(each.total_bytes)}`);
  $("#devices").textContent = devices.join(", ");
  const names = listing.models.flatMap((model) => [model.name, ...model.adapters]);
  const current = JSON.stringify([listing.run, names]);
  if (current !== askedFor && !listing.loading) {
    chatModels = await fetchChatModels();
    askedFor = current;
  }
  if (!listing.loading) offer(names, hasConversation);
  const chosen = $("#model").value;
  const canAnswer = chatModels.includes(chosen);
  $("#chat").hidden = !canAnswer && !(hasConversation && !names.includes(chosen));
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

function offer(names, hasConversation) {
  const select = $("#model");
  const chosen = select.value;
  const options = names.map((name) => new Option(name, name));
  const isGone = hasConversation && chosen && !names.includes(chosen);
  if (isGone) options.push(new Option(`${chosen} (removed)`, chosen));
  show(select, options);
  select.value = isGone || names.includes(chosen) ? chosen : (names.find((name) => chatModels.includes(name)) ?? names[0]);
}

function rows(model) {
  const state = [model.state, model.on_demand && "on demand", model.version > 1 && `version ${model.version}`];
  const running = model.waiting ? `${model.running}, and ${model.waiting} waiting` : `${model.running}`;
  const memory = model.memory_bytes ? inWords(model.memory_bytes) : "";
  const figures = [memory, model.precision ?? "", running, `${model.totals.requests}`];
  return [
    ...described("", model, model.name, state.filter(Boolean).join(", "), ...figures),
    ...Object.entries(model.adapter_states).flatMap(([name, adapter]) => {
      return described("adapter", adapter, name, adapter.error ? "adapter, failed" : "adapter");
    }),
  ];
}

// A row of the table, and one under it for the checkpoint. On a narrow screen, each cell shows its own heading.
function described(className, source, ...texts) {
  const headings = $("#models thead").querySelectorAll("th");
  const cells = texts.map((text, index) => {
    const cell = element("td", "", text);
    cell.dataset.heading = headings[index].textContent;
    return cell;
  });
  const identity = (source.commit ?? source.digest ?? "").replace("sha256:", "").slice(0, 12);
  const checkpoint = element("td", "", [source.location, identity].filter(Boolean).join(" at "));
  checkpoint.colSpan = headings.length;
  const own = element("tr", className, ...cells);
  return source.location ? [own, element("tr", `checkpoint ${className}`, checkpoint)] : [own];
}

function inWords(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return `${Number((Math.max(0, bytes) / 1e6).toPrecision(3))} MB`;
}
