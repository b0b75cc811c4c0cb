// Asking, stopping and starting anew.

import { attach, startAttachments, takeAttached } from "./attachments.js";
import { $ } from "./dom.js";
import { streamChat } from "./server.js";
import { Transcript, keepingPlace } from "./transcript.js";

const transcript = new Transcript();
let answering = null; // what stops the answer that is on its way
let followed = { name: "", checkpoint: "", isGone: false }; // the model that is chosen

export const hasConversation = () => transcript.turns.length > 0;

// Says so when a conversation's model has gone, or another answers in its place. `model` is from /status/models.
export function followModel(name, model) {
  const source = model?.adapter_states[name] ?? model;
  const checkpoint = source?.commit ?? source?.digest ?? (name === followed.name ? followed.checkpoint : "");
  const before = followed;
  followed = { name, checkpoint, isGone: !model };
  $("#send").disabled = Boolean(answering) || followed.isGone;
  if (!hasConversation()) return;
  if (followed.isGone) remark(`${name} is no longer served. Choose another model to go on, or start anew.`, "error");
  else if (name !== before.name || before.isGone) remark(`From here on, ${name} answers.`);
  else if (before.checkpoint && checkpoint !== before.checkpoint) remark(`From here on, a new version of ${name} answers.`);
}

// The server answers again.
export function forgetOutage() {
  if ($("#remark").classList.contains("outage")) remark("");
}

export function startChat() {
  startAttachments((text) => remark(text, "error"));
  $("#composer").onsubmit = async (event) => {
    event.preventDefault();
    if ($("#send").disabled) return;
    const images = await takeAttached();
    if (!answering && (images.length || $("#message").value.trim())) ask($("#message").value, images);
  };
  $("#message").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("#composer").requestSubmit();
  };
  $("#stop").onclick = () => answering?.abort();
  $("#restart").onclick = () => {
    answering?.abort();
    transcript.clear();
    remark("");
    $("#message").focus();
  };
}

async function ask(question, images) {
  setAnswering(new AbortController());
  remark("");
  $("#message").value = "";
  const turn = transcript.add(question, images);
  transcript.update(turn, { note: "Waiting for the model." });
  const dropped = [];
  let note = "";
  try {
    const finish = await answerWithinContext(turn, dropped);
    if (finish === "length") note = "Cut off at the model's limit.";
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    note = wasStopped ? "Stopped." : "Broken off.";
    if (!wasStopped) remark(error.message, error.kind === "refused" && error.status < 502 ? "error" : "error outage");
  }
  if (turn.answer) transcript.update(turn, { note });
  else takeBack(turn, dropped);
  setAnswering(null);
}

// Leaves out the oldest turns, and lists them in `dropped`, until the rest fit. Returns why the answer ended.
async function answerWithinContext(turn, dropped) {
  for (;;) {
    try {
      return await answer(turn);
    } catch (error) {
      const oldest = error.code === "context_length_exceeded" && transcript.dropOldest();
      if (!oldest) throw error;
      dropped.push(oldest);
    }
  }
}

async function answer(turn) {
  const temperature = $("#temperature").value === "" ? null : $("#temperature").valueAsNumber;
  const request = { model: $("#model").value, messages: transcript.messages(), temperature };
  let finish = null;
  await streamChat(request, answering.signal, ({ delta, finish_reason }) => {
    finish = finish_reason ?? finish;
    const answer = turn.answer + (delta.content ?? "");
    transcript.update(turn, { answer, reasoning: turn.reasoning + (delta.reasoning ?? ""), note: "" });
  });
  return finish;
}

// A question with no answer is no part of the conversation, so it goes back to where it was typed.
function takeBack(turn, dropped) {
  if (!transcript.turns.includes(turn)) return;
  transcript.remove(turn);
  dropped.forEach((each) => transcript.update(each, { isDropped: false }));
  $("#message").value = [turn.question, $("#message").value].filter(Boolean).join("\n");
  attach(turn.images);
  if (!$("#remark").textContent) remark("There was no answer, so your message is back in the box.");
}

function setAnswering(stopper) {
  answering = stopper;
  $("#send").disabled = Boolean(stopper) || followed.isGone;
  $("#stop").disabled = !stopper;
}

function remark(text, kind = "") {
  keepingPlace(() => {
    $("#remark").textContent = text;
    $("#remark").className = kind;
  });
}
