// Follows the run's phase, and tells the other parts of the page.

import { address, call, draw, identifyPage, notify, openTab, part, pause, reasonOf } from "./link.js";

const POLL_MS = 700;
let lookUp;
export const isRun = new Promise((resolve) => (lookUp = resolve));

async function follow() {
  const askedAt = performance.now();
  const response = await call(address("api/now"));
  if (!response.ok) return notify("offline", `This run cannot be shown: ${await reasonOf(response)}.`);
  const { page, task, banner } = await response.json();
  identifyPage(page);
  draw(part("banner"), banner);
  notify("offline", "");
  document.body.dataset.page = page === "home" ? "home" : "run";
  lookUp(page !== "home");
  dispatchEvent(new CustomEvent("task", { detail: { task, askedAt } }));
}

export async function mount() {
  document.addEventListener("click", ({ target }) => {
    if (target.dataset.tab) openTab(target.dataset.tab);
    if (target.id === "problem") notify("problem", "");
  });
  isRun.then(() => {
    openTab(location.hash.slice(1));
    history.replaceState(null, "", location.pathname + location.search);
  });
  while (true) {
    await follow().catch(() => notify("offline", "The app is out of reach. This page goes on when it is back."));
    await pause(POLL_MS);
  }
}
