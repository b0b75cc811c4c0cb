// Asks the server once a second how it is, and says so.

import { startChat } from "./chat.js";
import { $ } from "./dom.js";
import { chosenModel, showModels } from "./models.js";
import { drawPlots } from "./plots.js";
import { Samples } from "./samples.js";
import { getJson, hasKey, setKey } from "./server.js";

const POLL_MS = 1000;
let samples = new Samples();

async function refresh() {
  const listing = await getJson("status/models");
  await showModels(listing);
  const model = chosenModel(listing);
  const rows = (await getJson("status")).filter((row) => row.runner === model?.name);
  samples.add(rows, JSON.stringify([listing.run, model?.name, model?.version]), performance.now() / 1000);
  drawPlots(samples);
  if (listing.loading) return "The server is starting.";
  if (!model) return "The server has no models.";
  if (model.error) return model.error;
  return rows.every((row) => row.healthy) ? "" : "A replica of this model is stuck or dead.";
}

function trouble(error) {
  if (error.status !== 401) return error.message;
  $("#key-form").hidden = false;
  return hasKey() ? "That API key is wrong." : "This server needs an API key.";
}

async function poll() {
  try {
    $("#notice").textContent = await refresh();
    $("#panels").classList.remove("stale");
  } catch (error) {
    $("#notice").textContent = trouble(error);
    $("#panels").classList.add("stale");
  }
  setTimeout(poll, POLL_MS);
}

$("#key").onchange = () => setKey($("#key").value);
$("#key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey($("#key").value);
  $("#notice").textContent = "Trying the key.";
};
$("#model").onchange = () => {
  samples = new Samples();
};
startChat();
poll();
