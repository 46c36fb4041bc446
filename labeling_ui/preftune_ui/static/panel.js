// A part of the page that the server draws. A form's `data-do` names its action.

import { isRun } from "./banner.js";
import { address, call, draw, isOnScreen, notify, openTab, pause, reasonOf, say } from "./link.js";

const LOOK_MS = 100;
const REFRESH_MS = 1500;

async function submit(form, submitter) {
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  notify("problem", "");
  try {
    // With no time limit: sampling and uploads take as long as they take.
    const request = { method: "POST", body: new FormData(form, submitter), signal: null };
    const response = await call(address(`do/${form.dataset.do}`), request);
    if (!response.ok) return notify("problem", `Not done: ${await reasonOf(response)}.`);
    const reply = await response.json();
    if (reply.say) say(reply.say);
    if (reply.show) document.querySelector(form.dataset.show).innerHTML = reply.show;
    if (reply.go) location.assign(reply.go);
    if (form.dataset.then) openTab(form.dataset.then);
  } catch {
    notify("problem", "Not done: the app is out of reach.");
  } finally {
    form.ariaBusy = null;
  }
}

export async function mount(element) {
  const panel = element.querySelector(".panel");
  let page = 0;
  let due = 0;

  async function refresh() {
    const response = await call(address(`view/${panel.dataset.view}`, { page }), { signal: null });
    if (!response.ok) return notify("problem", `This tab cannot be shown: ${await reasonOf(response)}.`);
    draw(panel, await response.text());
    for (const link of panel.querySelectorAll("[data-file]")) link.href = address(`get/${link.dataset.file}`);
  }

  panel.addEventListener("submit", async (event) => {
    event.preventDefault();
    await submit(event.target, event.submitter);
    due = 0;
  });
  panel.addEventListener("click", ({ target }) => {
    if (!target.dataset.page) return;
    [page, due] = [target.dataset.page, 0];
    scrollTo(0, 0);
  });
  panel.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !("enter" in event.target.dataset)) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  });

  await isRun;
  while (panel.isConnected) {
    if (!isOnScreen(panel)) due = 0;
    else if (performance.now() > due) {
      const start = performance.now();
      due = Infinity;
      await refresh().catch(() => {}); // the banner says that the app is out of reach
      if (due) due = performance.now() + REFRESH_MS + 5 * (performance.now() - start); // a slow view waits longer
    }
    await pause(LOOK_MS);
  }
}
