// A desktop's screen, as one screenshot after another.

import { isRefusal, readStart } from "../api/client.js";
import { delay, poll } from "../api/poll.js";
import { fill, h } from "../ui/dom.js";
import { troubleSpot } from "../ui/notices.js";
import { isAwake } from "./awake.js";

const PAUSE_MS = 500;
const IMAGE_BYTES = 32 << 20;

/** @param {import("./page.js").View} view */
export function desktopTab({ id, signal }) {
  const trouble = troubleSpot();
  const canvas = h("canvas", { class: "desktop", role: "img", "aria-label": "The screen" });
  const frame = h("div", {}, h("p", { class: "faint" }, "Taking a screenshot…"));
  const done = new AbortController();
  /** @param {string} text */
  const say = (text) => fill(frame, h("p", { class: "faint" }, text));

  async function draw() {
    if (!(await isAwake(id, signal))) return say("The sandbox is not running.");
    const options = { query: { format: "jpeg" }, signal };
    const { content } = await readStart(["sandboxes", id, "screen"], IMAGE_BYTES, options);
    // Drawn as pixels, so nothing of the guest's becomes a document.
    const image = await createImageBitmap(content);
    Object.assign(canvas, { width: image.width, height: image.height });
    canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(image);
    if (!canvas.isConnected) fill(frame, canvas);
  }

  /** @param {unknown} error */
  function stopIfNoScreen(error) {
    if (!isRefusal(error, "invalid_request")) throw error;
    say("This sandbox has no screen. Those from the desktop template have one.");
    done.abort();
  }

  poll(
    AbortSignal.any([signal, done.signal]),
    trouble,
    () => draw().catch(stopIfNoScreen),
    (cut) => delay(PAUSE_MS, cut),
  );
  return h("div", { class: "stack" }, trouble.element, frame);
}
