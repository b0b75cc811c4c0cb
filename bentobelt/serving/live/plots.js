// Drawing the samples, and saying what the reasons for waiting mean.

import { $, element, show } from "./dom.js";
import { WINDOW_SECONDS } from "./samples.js";

const COLOURS = ["#3b82f6", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#78716c"];
const LOWEST_TOPS = { requests: 4, batch: 4, queue: 4, cache: 10, speed: 10 };
const REASONS = {
  slots: "As many are running as may: max_running, or the method's concurrency.",
  cache: "The running requests are expected to need the KV cache: kv_cache_tokens.",
  step_budget: "Earlier prompts fill the step, which keeps the streams steady: target_gap_ms.",
  shared_prefix: "An earlier request is reading the same prefix, which this one will then skip.",
  speed_floor: "One more stream would slow all of them below min_tokens_per_s.",
  fill: "Requests are held until as many as the setting fill wait.",
  live_traffic: "It is bulk work, and live requests go first.",
  slow_reader: "Its client is not reading the answer.",
  batch: "It is to go in one of the next batches.",
  load: "The model is being loaded, or waits for another to make room.",
};

// A plot of something that the model does not have is hidden.
export function drawPlots(samples, now) {
  const isCurrent = samples.isCurrent(now);
  for (const plot of ["requests", "speed", "batch", "cache"]) {
    const series = samples.series(plot);
    $(`#${plot}`).hidden = !series.length;
    if (series.length) draw(plot, series, now, isCurrent);
  }
  const waiting = samples.series("queue").filter(([, runs]) => runs.flat().some(([, value]) => value));
  draw("queue", waiting, now, isCurrent);
  show($("#reasons-now"), explained(waiting.map(([reason]) => reason)));
  show($("#reasons"), explained(Object.keys(REASONS)));
}

function explained(reasons) {
  return reasons.flatMap((reason) => [element("dt", "", reason), element("dd", "", REASONS[reason] ?? "")]);
}

function draw(plot, series, now, isCurrent) {
  const canvas = $(`#${plot} canvas`);
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const values = series.flatMap(([, runs]) => runs.flat().map(([, value]) => value));
  const top = Math.ceil(Math.max(LOWEST_TOPS[plot], ...values));
  pen.font = "12px system-ui, sans-serif";
  pen.fillStyle = getComputedStyle(canvas).color;
  pen.fillText(top, 0, 16);
  pen.lineWidth = 2;
  const legend = series.map(([name, runs], index) => {
    pen.strokeStyle = COLOURS[index % COLOURS.length];
    for (const run of runs) {
      pen.beginPath();
      for (const [seconds, value] of run) {
        pen.lineTo(width * (1 - (now - seconds) / WINDOW_SECONDS), height - 2 - ((height - 22) * value) / top);
      }
      pen.stroke();
    }
    const latest = isCurrent ? runs.at(-1)?.at(-1)[1] : undefined;
    const label = element("span", "", `${name} ${latest === undefined ? "unknown" : inFigures(latest)}`);
    label.style.borderColor = pen.strokeStyle;
    return label;
  });
  $(`#${plot} output`).replaceChildren(...(legend.length ? legend : [isCurrent ? "none" : "unknown"]));
  const ages = [WINDOW_SECONDS, WINDOW_SECONDS / 2].map((seconds) => `${seconds} s ago`);
  show($(`#${plot} .axis`), [...ages, "now"].map((text) => element("span", "", text)));
}

function inFigures(value) {
  return value < 10 ? Number(value.toFixed(1)) : Math.round(value);
}
