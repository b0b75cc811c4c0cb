// Asks the server once a second how it is, and says so.

import { followModel, forgetOutage, hasConversation, startChat } from "./chat.js";
import { $ } from "./dom.js";
import { chosenModel, showModels } from "./models.js";
import { drawPlots } from "./plots.js";
import { Samples } from "./samples.js";
import { getJson, hasKey, setKey } from "./server.js";

const POLL_MS = 1000;
const samples = new Samples();
const now = () => performance.now() / 1000;

async function refresh() {
  const listing = await getJson("status/models");
  await showModels(listing, hasConversation());
  const model = chosenModel(listing);
  const rows = (await getJson("status")).filter((row) => row.runner === model?.name);
  if (model) samples.add(model, rows, listing.run, now());
  else samples.interrupt();
  if (listing.loading) return "The server is starting.";
  forgetOutage();
  followModel($("#model").value, model);
  if (!model) return listing.models.length ? "This model is no longer served." : "The server has no models.";
  const error = model.error ?? model.adapter_states[$("#model").value]?.error;
  if (error) return error;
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
    samples.interrupt();
  }
  drawPlots(samples, now());
  setTimeout(poll, POLL_MS);
}

$("#key").onchange = () => setKey($("#key").value);
$("#key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey($("#key").value);
  $("#notice").textContent = "Trying the key.";
};
startChat();
poll();
