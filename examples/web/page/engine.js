// The page's side of the worker.

/** @typedef {{heap: number, gpu?: number}} Memory In bytes. */
/** @typedef {Memory & {backend: string, description: string}} Loaded */
/** @typedef {{text: string, speed?: number, latency: number}} Piece In tokens/s and seconds. */
/** @typedef {Memory & {tokens: number[], ending: string, forgotten: number, speed?: number}} Answer */

/** One model in a worker of its own, because a wasm heap never shrinks. One request at a time. */
export class Engine {
  #worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  /** @type {{update: Function, done: Function, failed: Function} | undefined} */
  #pending;
  closed = false;

  /** @param {(message: string) => void} onCrash Called once, after the engine has closed. */
  constructor(onCrash) {
    const crash = (/** @type {string} */ message) => {
      if (this.closed) return;
      this.close(new Error(message));
      onCrash(message);
    };
    // A script that fails to load gives an event without a message.
    this.#worker.onerror = (event) =>
      crash(event.message || "The worker did not start. Is pkg/web_chat.js beside this page?");
    this.#worker.onmessage = ({ data: { kind, value } }) => {
      if (kind === "crashed") crash(value);
      else this.#pending?.[kind](kind === "failed" ? new Error(value) : value);
    };
  }

  /** @param {object} request @param {Function} update @returns {Promise<any>} */
  #request(request, update) {
    return new Promise((done, failed) => {
      this.#pending = { update, done, failed };
      this.#worker.postMessage(request);
    });
  }

  /**
   * @param {Blob} file
   * @param {{backend: string, greedy: boolean}} options
   * @param {(bytes: number) => void} onProgress
   * @returns {Promise<Loaded>}
   */
  load(file, options, onProgress) {
    return this.#request({ kind: "load", file, ...options }, onProgress);
  }

  /**
   * @param {string} message
   * @param {number} limit
   * @param {(piece: Piece) => void} onPiece
   * @returns {Promise<Answer>}
   */
  reply(message, limit, onPiece) {
    return this.#request({ kind: "reply", message, limit }, onPiece);
  }

  /** Ends the pending reply at its next piece. */
  stop() {
    this.#worker.postMessage({ kind: "stop" });
  }

  /** Starts a new conversation. No reply may be pending. */
  forget() {
    this.#worker.postMessage({ kind: "forget" });
  }

  /** Frees the model. @param {Error} reason What a pending request fails with. */
  close(reason) {
    this.closed = true;
    this.#worker.terminate();
    this.#pending?.failed(reason);
    this.#pending = undefined;
  }
}
