// The cards, their buttons and their keys.

import { isRun } from "./banner.js";
import { desk, onSingleClick, refresh, send } from "./desk.js";
import { isWriting, mountEditor, onEditorKey, resetEditor, write } from "./editor.js";
import { draw, isOnScreen, part, pause } from "./link.js";

const POLL_MS = 400;
const UNREAD_MS = 300; // a choice this soon after a question appears is a slip of the finger
const SAVED = { skip: "Skipped", all_bad: "Marked all bad", flag: "Flagged" };
const WRITING_HINT = ". Writing a reply teaches more";
let shownAt = 0;
let drawnAt = 0;
let isChoosing = false;

async function choose(route, body, confirmation) {
  if (isChoosing || part("screen").ariaBusy) return;
  isChoosing = true;
  part("cards")?.querySelector(`[data-card="${body.card}"]`)?.classList.add("chosen");
  await send(route, body, confirmation);
  part("cards")?.querySelector(".chosen")?.classList.remove("chosen");
  isChoosing = false;
}

function answer(outcome, details = {}) {
  const { question, comparing } = desk.view ?? {};
  const hint = outcome === "all_bad" && !comparing ? WRITING_HINT : "";
  const confirmation = (SAVED[outcome] ?? `Saved card ${details.card + 1}`) + hint;
  if (question) choose("answer", { ticket: question.ticket, outcome, ...details }, confirmation);
}

function undo() {
  if (desk.view?.undo) choose("undo", { ticket: desk.view.undo }, "Undone");
}

function flag() {
  if (!desk.view?.question || isChoosing) return;
  part("note").value = part("flagging").returnValue = "";
  part("flagging").showModal();
}

function render(view) {
  const isNew = !desk.view || view.question?.ticket !== desk.view.question?.ticket;
  [desk.view, drawnAt] = [view, performance.now()];
  draw(part("screen"), view.html);
  if (document.activeElement !== part("name")) part("name").value = view.name;
  part("who").hidden = view.signed_in;
  for (const id of ["write", "skip", "all-bad", "flag"]) part(id).disabled = !view.question;
  part("write").hidden = view.comparing;
  part("undo").disabled = !view.undo;
  if (!isNew) return;
  resetEditor(view);
  part("flagging").close("");
  if (view.question) settle();
}

async function settle() {
  const mine = (shownAt = performance.now());
  part("screen").ariaBusy = "true";
  if (part("prompt").getBoundingClientRect().top < 0) part("prompt").scrollIntoView();
  await pause(UNREAD_MS);
  if (shownAt === mine) part("screen").ariaBusy = null;
}

// A question on screen is never swapped unasked, or a key would land on text that nobody read. It only goes.
function withdraw({ detail: { task, askedAt } }) {
  const isOver = desk.view?.question && task !== desk.view.task && askedAt > drawnAt;
  if (isOver && !isWriting() && !desk.sending) render({ ...desk.view, question: null, undo: null, html: "" });
}

const BUTTONS = { write, skip: () => answer("skip"), "all-bad": () => answer("all_bad"), undo, flag };
const KEYS = { w: write, s: BUTTONS.skip, a: BUTTONS["all-bad"], u: undo, f: flag };

function onKey(event) {
  const isTyping = event.target.closest("input, textarea, select");
  const isElsewhere = !isOnScreen(part("desk")) || part("flagging").open;
  if (isWriting() && !isElsewhere) return onEditorKey(event);
  if (isTyping || isElsewhere || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.repeat) return void (event.key === "Enter" && event.preventDefault());
  // By the key's place too: on some layouts the digits need Shift, and on others no letter is Latin.
  const place = /^(?:Digit|Key)(.)$/.exec(event.code)?.[1] ?? "";
  const key = (/^[a-z\d]$/i.test(event.key) || !place ? event.key : place).toLowerCase();
  const card = Number(key) - 1;
  const action = desk.view?.question?.cards[card] === undefined ? KEYS[key] : () => answer("pick", { card });
  if (!action) return;
  event.preventDefault();
  action();
}

function rename({ target }) {
  const url = new URL(location.href);
  url.searchParams.delete("name"); // which would win at the next refresh
  history.replaceState(null, "", url);
  target.blur();
  send("name", { name: target.value, ticket: desk.view.question?.ticket ?? "" }, "");
}

export async function mount() {
  if (!(await isRun)) return;
  mountEditor();
  desk.addEventListener("view", ({ detail }) => render(detail));
  addEventListener("task", withdraw);
  document.addEventListener("keydown", onKey);
  onSingleClick(part("screen"), ".card", (card) => answer("pick", { card: Number(card.dataset.card) }));
  onSingleClick(part("actions"), "button", (button) => BUTTONS[button.id]());
  part("name").addEventListener("change", rename);
  part("flagging").addEventListener("close", ({ target: { returnValue: choice } }) => {
    if (choice) answer("flag", { note: part("note").value, halt: choice === "halt" });
  });
  while (true) {
    if (!desk.view?.question && !desk.sending && isOnScreen(part("desk"))) await refresh().catch(() => {});
    await pause(POLL_MS);
  }
}
