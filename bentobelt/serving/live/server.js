// Calls to the server that this page came from.

const ROOT = new URL("..", import.meta.url);
const POLL_LIMIT_MS = 4000;
let key = "";

export class Failure extends Error {
  // `kind` is "refused" if the server has answered, "silent" if it takes too long, and "gone" if it cannot be reached.
  constructor(kind, message, status = 0, code = "") {
    super(message);
    Object.assign(this, { kind, status, code });
  }
}

export function setKey(given) {
  key = given.trim();
}

export const hasKey = () => key !== "";

export function getJson(route) {
  return failingClearly(async () => (await call(route, { signal: AbortSignal.timeout(POLL_LIMIT_MS) })).json());
}

// Calls `onChoice` for each event of a chat's stream, and returns once that has ended well.
export function streamChat(request, signal, onChoice) {
  return failingClearly(async () => {
    const body = JSON.stringify({ ...request, stream: true });
    const reply = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const data of eventData(reply.body)) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Failure("refused", event.error.message, 0, event.error.code);
      onChoice(event.choices[0]);
    }
    throw new Failure("gone", "The connection ended before the answer did.");
  });
}

async function call(route, options) {
  if (!/^[!-~]*$/.test(key)) throw new Failure("refused", "No key has such characters.", 401);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const reply = await fetch(new URL(route, ROOT), { ...options, headers, cache: "no-store" });
  if (reply.ok) return reply;
  const error = await reply.json().then((body) => body.error, () => null);
  throw new Failure("refused", error?.message ?? `The server answers ${reply.status}.`, reply.status, error?.code);
}

async function failingClearly(work) {
  try {
    return await work();
  } catch (error) {
    if (error.name === "TimeoutError") throw new Failure("silent", "The server does not answer: it is frozen, or too busy.");
    if (error instanceof TypeError) throw new Failure("gone", "The server cannot be reached: it has stopped, or the network is down.");
    throw error;
  }
}

async function* eventData(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
}
