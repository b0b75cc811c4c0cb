// The chosen model's figures over the last minute and a half.

export const WINDOW_SECONDS = 90;
const MAX_GAP_SECONDS = 5; // between two samples that a line joins. A hidden tab is polled less often

export class Samples {
  points = [];
  #name = "";
  #isInterrupted = false;

  // `model` is from /status/models, and `rows` are its own of /status. Its counters start anew with each `run`.
  add(model, rows, run, seconds) {
    if (model.name !== this.#name) this.points = [];
    const last = this.points.at(-1);
    const follows = last && !this.#isInterrupted && last.run === run && seconds - last.seconds <= MAX_GAP_SECONDS;
    const { totals } = model;
    const gain = (name) => Math.max(0, totals[name] - (last.totals[name] ?? 0));
    const rates = (names) => Object.fromEntries(
      Object.entries(names)
        .filter(([, total]) => total in totals)
        .map(([line, total]) => [line, follows ? gain(total) / (seconds - last.seconds) : null]),
    );
    const queue = {};
    for (const [reason, count] of rows.flatMap((row) => Object.entries(row.waiting))) {
      queue[reason] = (queue[reason] ?? 0) + count;
    }
    const uses = rows.map((row) => row.cache_use).filter((use) => use !== undefined);
    const lines = {
      requests: { ...rates({ "ended/s": "requests" }), running: rows.reduce((sum, row) => sum + row.running, 0) },
      speed: rates({ output: "output_tokens", prompt: "prompt_tokens" }),
      batch: "batches" in totals ? { mean: follows ? gain("batched_rows") / Math.max(1, gain("batches")) : null } : {},
      cache: uses.length ? { held: 100 * Math.max(...uses) } : {},
      queue,
    };
    const kept = this.points.filter((point) => seconds - point.seconds <= WINDOW_SECONDS);
    this.points = [...kept, { seconds, run, totals, follows, lines }];
    this.#name = model.name;
    this.#isInterrupted = false;
  }

  // Nothing is known of the time until the next sample.
  interrupt() {
    this.#isInterrupted = true;
  }

  // Each line of one plot by its name, as runs of [seconds, value] that have no outage within them.
  series(plot) {
    const names = new Set(this.points.flatMap((point) => Object.keys(point.lines[plot])));
    return [...names].map((name) => {
      const runs = [[]];
      for (const { seconds, follows, lines } of this.points) {
        const value = name in lines[plot] ? lines[plot][name] : 0;
        if (!follows) runs.push([]);
        if (value !== null) runs.at(-1).push([seconds, value]);
      }
      return [name, runs.filter((run) => run.length)];
    });
  }

  isCurrent(seconds) {
    return !this.#isInterrupted && seconds - (this.points.at(-1)?.seconds ?? -Infinity) <= MAX_GAP_SECONDS;
  }
}
