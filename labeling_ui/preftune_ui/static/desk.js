// The Label tab's state, and its exchanges with the server.

import { address, call, notify, part, pause, reasonOf } from "./link.js";

const RETRY_MS = 500;
const SLOW_MS = 1200;
const UNSAVED = "Not saved yet: the app is not answering. Keep this page open, and it will be sent again.";
let queue = Promise.resolve();

// `view` is the server's last screen, and `sending` counts the changes that it has yet to confirm.
export const desk = Object.assign(new EventTarget(), { view: null, sending: 0, changes: 0 });

const show = (view) => desk.dispatchEvent(new CustomEvent("view", { detail: view }));

export async function refresh() {
  const changes = desk.changes;
  const response = await call(address("api/screen"));
  const view = response.ok && (await response.json());
  if (view && changes === desk.changes) show(view);
}

// Tries until the server answers. Repeating is safe, because a ticket is answered or undone only once.
async function insist(route, body) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const slow = setTimeout(() => notify("problem", UNSAVED), SLOW_MS);
  while (true) {
    try {
      const response = await call(address(`api/${route}`), request);
      if (response.status >= 500) throw new Error(response.statusText);
      const reply = response.ok && (await response.json());
      clearTimeout(slow);
      notify("problem", reply ? "" : `Not saved: ${await reasonOf(response)}.`);
      return reply;
    } catch {
      notify("problem", UNSAVED);
      await pause(RETRY_MS);
    }
  }
}

// In order, so that a pick that follows a change of name is made under that name.
export function send(route, body, confirmation, onStored = () => {}) {
  desk.sending++;
  desk.changes++;
  queue = queue.then(async () => {
    const reply = await insist(route, body);
    if (reply.stored) onStored();
    if (reply) part("saved").textContent = reply.stored === false ? "Already answered" : confirmation;
    if (--desk.sending) return;
    if (reply) show(reply);
    else await refresh().catch(() => {});
  });
  return queue;
}

export function onSingleClick(container, selector, action) {
  let pressed = null;
  container.addEventListener("pointerdown", (event) => (pressed = event));
  container.addEventListener("click", (event) => {
    const button = event.target.closest(selector);
    const isDrag = event.detail && pressed && Math.hypot(event.x - pressed.x, event.y - pressed.y) > 6;
    if (!button || event.detail > 1 || (isDrag && !getSelection().isCollapsed)) return;
    if (event.detail) button.blur(); // or a later Space would press it again
    action(button);
  });
}

addEventListener("leaving", () => (desk.sending = 0));
addEventListener("beforeunload", (event) => desk.sending && event.preventDefault());
