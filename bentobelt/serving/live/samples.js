// The chosen model's figures over the last minute and a half.

export const POINTS = 90;

export class Samples {
  points = [];
  #source = "";

  // `rows` are those of /status for one model. Its counters start anew with each `source`.
  add(rows, source, seconds) {
    const sum = (name) => rows.reduce((total, row) => total + (row[name] ?? 0), 0);
    const totals = { output: sum("output_tokens"), prompt: sum("prompt_tokens") };
    const before = source === this.#source ? this.points.at(-1) : undefined;
    const rate = (name) => (before ? Math.max(0, totals[name] - before.totals[name]) / (seconds - before.seconds) : 0);
    const queue = {};
    for (const [reason, count] of rows.flatMap((row) => Object.entries(row.waiting))) {
      queue[reason] = (queue[reason] ?? 0) + count;
    }
    const point = {
      seconds,
      totals,
      queue,
      speed: { output: rate("output"), prompt: rate("prompt") },
      batch: { batch: sum("batch_size"), running: sum("running") },
      cache: { held: 100 * Math.max(0, ...rows.map((row) => row.cache_use ?? 0)) },
    };
    this.points = [...this.points.slice(-POINTS), point];
    this.#source = source;
  }

  // The values of one plot, by the name of each line.
  series(plot) {
    const names = new Set(this.points.flatMap((point) => Object.keys(point[plot])));
    return [...names].map((name) => [name, this.points.map((point) => point[plot][name] ?? 0)]);
  }
}
