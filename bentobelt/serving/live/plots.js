// Drawing the samples, and saying what the reasons for waiting mean.

import { $, element, show } from "./dom.js";
import { POINTS } from "./samples.js";

const COLOURS = ["#3b82f6", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#78716c"];
const LOWEST_TOPS = { batch: 4, queue: 4, cache: 10, speed: 10 };
const REASONS = {
  slots: "As many are running as may: max_running, or the method's concurrency.",
  cache: "The running requests are expected to need the KV cache: kv_cache_tokens.",
  step_budget: "Earlier prompts fill the step, which keeps the streams steady: target_gap_ms.",
  speed_floor: "One more stream would slow all of them below min_tokens_per_s.",
  fill: "Requests are held until as many as the setting fill wait.",
  live_traffic: "It is bulk work, and live requests go first.",
  slow_reader: "Its client is not reading the answer.",
  batch: "It is to go in one of the next batches.",
  load: "The model is being loaded, or waits for another to make room.",
};

export function drawPlots(samples) {
  for (const plot of ["batch", "cache", "speed"]) draw(plot, samples.series(plot));
  const waiting = samples.series("queue").filter(([, values]) => values.some(Boolean));
  draw("queue", waiting);
  show($("#reasons-now"), explained(waiting.map(([reason]) => reason)));
  show($("#reasons"), explained(Object.keys(REASONS)));
}

function explained(reasons) {
  return reasons.flatMap((reason) => [element("dt", "", reason), element("dd", "", REASONS[reason] ?? "")]);
}

function draw(plot, series) {
  const canvas = $(`#${plot} canvas`);
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const top = Math.ceil(Math.max(LOWEST_TOPS[plot], ...series.flatMap(([, values]) => values)));
  pen.fillStyle = "#888";
  pen.fillText(top, 0, 16);
  pen.lineWidth = 2;
  const legend = series.map(([name, values], index) => {
    const colour = COLOURS[index % COLOURS.length];
    pen.strokeStyle = colour;
    pen.beginPath();
    values.forEach((value, at) => {
      const age = values.length - 1 - at;
      pen.lineTo(width * (1 - age / POINTS), height - 2 - ((height - 22) * value) / top);
    });
    pen.stroke();
    const label = element("span", "", `${name} ${Math.round(values.at(-1))}`);
    label.style.color = colour;
    return label;
  });
  $(`#${plot} output`).replaceChildren(...(legend.length ? legend : ["none"]));
}
