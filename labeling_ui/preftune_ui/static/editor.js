// The editor for a person's own reply.
// Drafts are in sessionStorage, by ticket, so that a refresh or a new sign-in loses none.

import { desk, onSingleClick, send } from "./desk.js";
import { notify, part } from "./link.js";

const WRITING = "writing"; // the ticket whose editor is open
const UNSAVED = "unsaved"; // text whose question left the screen before it was stored
const draftKey = (ticket) => `draft ${ticket}`;
export const isWriting = () => !part("editor").hidden;

function keepDraft() {
  sessionStorage.setItem(draftKey(desk.view.question.ticket), part("reply").value);
}

// The cards are hidden meanwhile, so that no stray click or key can vote.
function setWriting(isOpen) {
  if (!isOpen) part("reply").blur(); // or the next key would count as typing
  part("editor").hidden = !isOpen;
  part("actions").hidden = isOpen;
  part("desk").classList.toggle("writing", isOpen);
  if (!isOpen) return sessionStorage.removeItem(WRITING);
  sessionStorage.setItem(WRITING, desk.view.question.ticket);
  part("reply").focus();
}

export function write() {
  if (desk.view?.question && !desk.view.comparing && !desk.sending) setWriting(true);
}

function correct(card) {
  if (desk.sending) return;
  const texts = desk.view.question.cards.map((text) => text.trim());
  const isOwn = !["", ...texts].includes(part("reply").value.trim());
  if (!isOwn || confirm(`Replace your draft with reply ${card + 1}?`)) part("reply").value = texts[card];
  keepDraft();
  setWriting(true);
}

async function saveReply() {
  if (part("reply").readOnly) return;
  const { ticket } = desk.view.question;
  const forgetDraft = () => sessionStorage.removeItem(draftKey(ticket));
  part("reply").readOnly = true; // or words typed while it is on its way would be lost
  await send("write", { ticket, text: part("reply").value }, "Saved your reply", forgetDraft);
  part("reply").readOnly = false;
}

function closeEditor() {
  if (desk.sending) return;
  setWriting(false);
  notify("problem", "");
}

function showUnsaved(text) {
  sessionStorage.setItem(UNSAVED, text);
  part("unsaved-text").value = text;
  part("unsaved").hidden = !text;
}

// For a question that has just come on screen, or for none.
export function resetEditor({ question, draft }) {
  const open = sessionStorage.getItem(WRITING);
  const isResumed = open === question?.ticket;
  const stranded = isResumed ? "" : sessionStorage.getItem(draftKey(open));
  showUnsaved([sessionStorage.getItem(UNSAVED), stranded].filter(Boolean).join("\n\n"));
  part("reply").value = sessionStorage.getItem(draftKey(question?.ticket)) ?? draft;
  if (question && draft) keepDraft();
  part("starts").replaceChildren(...(question?.cards ?? []).map((_, card) => makeStart(card)));
  setWriting(isResumed || Boolean(question && draft));
}

function makeStart(card) {
  const button = document.createElement("button");
  button.textContent = card + 1;
  button.dataset.correct = card;
  button.ariaLabel = `Start from ${card + 1}`;
  return button;
}

export function onEditorKey(event) {
  if (event.isComposing || event.repeat) return;
  if (event.key === "Escape") closeEditor();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    saveReply();
  }
}

export function mountEditor() {
  part("reply").addEventListener("input", keepDraft);
  onSingleClick(part("desk"), "[data-correct]", (button) => correct(Number(button.dataset.correct)));
  onSingleClick(part("desk"), "#save", saveReply);
  onSingleClick(part("desk"), "#close", closeEditor);
  onSingleClick(part("desk"), "#discard", () => showUnsaved(""));
}
