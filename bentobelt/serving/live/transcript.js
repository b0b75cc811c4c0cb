// The conversation. What is shown and what is sent are both made from the same turns.

import { render } from "./answer.js";
import { picture } from "./attachments.js";
import { $, element, show } from "./dom.js";

const NEAR_THE_END = 8; // pixels

export class Turn {
  constructor(question, images) {
    this.images = images;
    this.question = question;
    this.answer = "";
    this.reasoning = "";
    this.note = "";
    this.isDropped = false;
    this.parts = { fold: element("details"), reasoning: element("p"), answer: element("div"), note: element("div", "note") };
    this.parts.fold.append(element("summary", "", "Reasoning"), this.parts.reasoning);
    const reply = element("div", "assistant", this.parts.fold, this.parts.answer, this.parts.note);
    this.view = element("div", "turn", element("div", "user", ...images.map(picture), element("p", "text", question)), reply);
  }

  get content() {
    if (!this.images.length) return this.question;
    const parts = this.images.map((url) => ({ type: "image_url", image_url: { url } }));
    return [...parts, { type: "text", text: this.question }];
  }

  draw() {
    this.view.classList.toggle("dropped", this.isDropped);
    this.parts.fold.hidden = !this.reasoning;
    show(this.parts.reasoning, [new Text(this.reasoning)]);
    show(this.parts.answer, render(this.answer));
    this.parts.note.textContent = this.isDropped ? "No longer sent, since the context is full." : this.note;
  }
}

export class Transcript {
  turns = [];

  add(question, images) {
    const turn = new Turn(question, images);
    this.turns.push(turn);
    turn.draw();
    $("#log").append(turn.view);
    $("#log").scrollTop = $("#log").scrollHeight;
    return turn;
  }

  remove(turn) {
    this.turns = this.turns.filter((each) => each !== turn);
    turn.view.remove();
  }

  clear() {
    this.turns.forEach((turn) => this.remove(turn));
  }

  // The last turn is the one that is being answered.
  messages() {
    const sent = this.turns.filter((turn) => !turn.isDropped);
    const pairs = sent.map((turn) => [{ role: "user", content: turn.content }, { role: "assistant", content: turn.answer }]);
    return pairs.flat().slice(0, -1);
  }

  // Returns the turn that is left out from now on, if there is one before the last.
  dropOldest() {
    const oldest = this.turns.slice(0, -1).find((turn) => !turn.isDropped);
    if (oldest) this.update(oldest, { isDropped: true });
    return oldest;
  }

  update(turn, changes) {
    keepingPlace(() => {
      Object.assign(turn, changes);
      turn.draw();
    });
  }
}

// The view follows new text only for a reader who is at its end.
export function keepingPlace(change) {
  const log = $("#log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight <= NEAR_THE_END;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}
