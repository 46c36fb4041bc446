// The editor for a person's own reply. Runs after cards.js, in the same scope.
// Drafts are in sessionStorage, by ticket, so that a refresh or a new sign-in loses none.

const WRITING = "writing"; // the ticket whose editor is open
const UNSAVED = "unsaved"; // text whose question left the screen before it was stored
const draftKey = (ticket) => `draft ${ticket}`;
const isWriting = () => !part("editor").hidden;

function keepDraft() {
  sessionStorage.setItem(draftKey(view.question.ticket), part("reply").value);
}

// The cards are hidden meanwhile, so that no stray click or key can vote.
function setWriting(isOpen) {
  if (!isOpen) part("reply").blur(); // or the next key would count as typing
  part("editor").hidden = !isOpen;
  part("cards").hidden = part("actions").hidden = isOpen;
  if (!isOpen) return sessionStorage.removeItem(WRITING);
  sessionStorage.setItem(WRITING, view.question.ticket);
  part("prompt").scrollTop = part("prompt").scrollHeight;
  part("reply").focus();
}

function write() {
  if (view?.question && !view.comparing && !busy) setWriting(true);
}

function correct(card) {
  if (busy) return;
  const texts = view.question.cards.map((text) => text.trim());
  const isOwn = !["", ...texts].includes(part("reply").value.trim());
  if (!isOwn || confirm(`Replace your draft with reply ${card + 1}?`)) part("reply").value = texts[card];
  keepDraft();
  setWriting(true);
}

async function saveReply() {
  if (busy) return;
  part("reply").readOnly = true; // or words typed while it is on its way would be lost
  await send("write", { ticket: view.question.ticket, text: part("reply").value }, "Saved your reply");
  part("reply").readOnly = false;
}

function closeEditor() {
  if (busy) return;
  setWriting(false);
  complain("");
}

function showUnsaved(text) {
  sessionStorage.setItem(UNSAVED, text);
  part("unsaved-text").value = text;
  part("unsaved").hidden = !text;
}

function forgetDraft(ticket) {
  sessionStorage.removeItem(draftKey(ticket));
}

// For a question that has just come on screen, or for none.
function resetEditor({ question, draft }) {
  const open = sessionStorage.getItem(WRITING);
  const isResumed = open === question?.ticket;
  const stranded = isResumed ? "" : sessionStorage.getItem(draftKey(open));
  showUnsaved([sessionStorage.getItem(UNSAVED), stranded].filter(Boolean).join("\n\n"));
  part("reply").value = sessionStorage.getItem(draftKey(question?.ticket)) ?? draft;
  if (draft) keepDraft();
  const starts = (question?.cards ?? []).map((_, card) => makeCorrector(card, card + 1, `Start from ${card + 1}`));
  part("starts").replaceChildren(...starts);
  setWriting(isResumed || Boolean(draft));
}

function makeCorrector(card, text, name) {
  const button = document.createElement("button");
  button.className = "correct";
  button.textContent = text;
  button.ariaLabel = name;
  onSingleClick(button, () => correct(card));
  return button;
}

function onEditorKey(event) {
  if (event.isComposing || event.repeat) return;
  if (event.key === "Escape") closeEditor();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    saveReply();
  }
}

part("reply").addEventListener("input", keepDraft);
onSingleClick(part("save"), saveReply);
onSingleClick(part("close"), closeEditor);
onSingleClick(part("discard"), () => showUnsaved(""));
