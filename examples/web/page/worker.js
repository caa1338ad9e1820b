// Runs the model off the page's thread. A request gets "update" messages, then "done" or "failed".
// After "crashed", the worker is unusable.
import init, { Model } from "./pkg/web_chat.js";

const PROGRESS_INTERVAL_MS = 50;

/** @type {Model} */
let model;
/** @type {WebAssembly.Memory} */
let memory;
let stopped = false;

/** @param {"update" | "done" | "failed" | "crashed"} kind @param {unknown} value */
function post(kind, value) {
  postMessage({ kind, value });
}

/** @param {any} error @returns {string} */
function describe(error) {
  return String(error?.message ?? error);
}

const channel = new MessageChannel();

/**
 * Lets a "stop" message in, since Flex never yields. setTimeout would add 4 ms to each token.
 * @returns {Promise<unknown>}
 */
function nextTask() {
  return new Promise((resolve) => {
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(null);
  });
}

/** @returns {import("./engine.js").Memory} */
function usage() {
  return { heap: memory.buffer.byteLength, gpu: model.deviceBytes() };
}

const requests = {
  /**
   * @param {{file: Blob, backend: string, greedy: boolean}} request
   * @returns {Promise<import("./engine.js").Loaded>}
   */
  async load({ file, backend, greedy }) {
    ({ memory } = await init());
    let shown = -Infinity;
    model = await Model.load(file, backend, greedy, (bytes) => {
      if (performance.now() - shown < PROGRESS_INTERVAL_MS && bytes < file.size) return;
      shown = performance.now();
      post("update", bytes);
    });
    return { backend: model.backend, description: model.description, ...usage() };
  },

  /**
   * @param {{message: string, limit: number}} request
   * @returns {Promise<import("./engine.js").Answer>}
   */
  async reply({ message, limit }) {
    stopped = false;
    const start = performance.now();
    let first = 0;
    let pieces = 0;
    // The first token is left out, because its time is the prompt's.
    const speed = (/** @type {number} */ tokens) => {
      const elapsed = performance.now() - first;
      return pieces > 0 && tokens > 1 && elapsed > 0 ? (1000 * (tokens - 1)) / elapsed : undefined;
    };
    const reply = await model.reply(message, limit, async (text) => {
      if (pieces++ === 0) first = performance.now();
      post("update", { text, speed: speed(pieces), latency: (first - start) / 1000 });
      await nextTask();
      return !stopped;
    });
    const [tokens, ending, forgotten] = [[...reply.tokens], reply.ending, reply.forgotten];
    reply.free();
    return { tokens, ending, forgotten, speed: speed(tokens.length), ...usage() };
  },
};

onmessage = async ({ data }) => {
  if (data.kind === "stop") stopped = true;
  else if (data.kind === "forget") model.forget();
  else {
    try {
      post("done", await requests[data.kind](data));
    } catch (error) {
      post(error instanceof WebAssembly.RuntimeError ? "crashed" : "failed", describe(error));
    }
  }
};

// Rust calls this before it traps, and the pending promise may then never settle.
globalThis.onPanic = (/** @type {string} */ message) => post("crashed", message);
onunhandledrejection = (event) => post("crashed", describe(event.reason));
