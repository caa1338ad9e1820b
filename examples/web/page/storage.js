// Keeps a download on disk, in the origin private file system, so that it is never whole in memory.
// A tab holds a lock of its file's name, so a file without a lock is a leftover.

const FOLDER = "burn-cubequant-downloads";

/** @returns {Promise<FileSystemDirectoryHandle>} Rejects on plain http and in some private modes. */
async function openFolder() {
  return (await navigator.storage.getDirectory()).getDirectoryHandle(FOLDER, { create: true });
}

/** Deletes the files of tabs that closed midway. @returns {Promise<void>} */
export async function removeLeftovers() {
  try {
    const folder = await openFolder();
    for await (const name of folder.keys()) {
      // Chromium writes to NAME.crswap until the file is closed.
      await navigator.locks.request(name.split(".")[0], { ifAvailable: true }, async (lock) => {
        if (lock) await folder.removeEntry(name).catch(() => {});
      });
    }
  } catch {
    // Without storage there are no leftovers.
  }
}

/**
 * Lends the stream's bytes to `use` as a file, and deletes the file afterwards.
 * @template T
 * @param {ReadableStream<Uint8Array>} stream
 * @param {(file: Blob) => Promise<T>} use
 * @returns {Promise<T>}
 */
export async function withFile(stream, use) {
  const withBlob = async () => use(await new Response(stream).blob());
  const folder = await openFolder().catch(() => undefined);
  if (!folder || !navigator.locks) return withBlob();

  const name = crypto.randomUUID();
  return navigator.locks.request(name, async () => {
    try {
      let handle, writable;
      try {
        handle = await folder.getFileHandle(name, { create: true });
        writable = await handle.createWritable();
      } catch {
        // Older Safari has the file system, but no createWritable.
        return await withBlob();
      }
      await stream.pipeTo(writable);
      return await use(await handle.getFile());
    } finally {
      await folder.removeEntry(name).catch(() => {});
    }
  });
}
