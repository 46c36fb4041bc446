// Runs once, with `element` holding cards.html. Text reaches the page as text nodes only.

const POLL_MS = 500;
const BOUNCE_MS = 300; // the same choice again this soon is a slip of the finger, not a second decision
const SAVED = { skip: "Skipped", all_bad: "Marked all bad", flag: "Flagged" };
const WRITING_HINT = ". Writing a reply teaches more";

const part = (id) => element.querySelector(`#${id}`);
const pause = () => new Promise((resume) => setTimeout(resume, POLL_MS));
let view = null;
let busy = false;
let requests = 0;
let last = { choice: null, at: -Infinity };

function complain(message) {
  part("problem").textContent = message;
  part("problem").hidden = !message;
}

// Tries until the server answers. Repeating is safe, because a ticket is answered or undone only once.
async function exchange(route, body) {
  const request = ++requests;
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  while (request === requests) {
    try {
      const response = await fetch(`/api/${route}`, body ? post : { cache: "no-store" });
      if (response.status === 401) return location.assign("/login");
      const reply = await response.json();
      if (request !== requests) return;
      complain(response.ok ? "" : `Not saved: ${reply.detail}.`);
      if (reply.stored) forgetDraft(body.ticket);
      if (response.ok) render(reply);
      return response.ok && reply;
    } catch {
      complain(
        body
          ? "Not saved yet: the app is out of reach. Keep this page open, and it will be sent again."
          : "The app has stopped. Your picks are saved.",
      );
      await pause();
    }
  }
}

async function send(route, body, confirmation) {
  if (busy) return;
  busy = true;
  const reply = await exchange(route, body);
  busy = false;
  element.querySelector(".chosen")?.classList.remove("chosen");
  if (reply) part("saved").textContent = reply.stored === false ? "Already answered" : confirmation;
}

function isDeliberate(choice) {
  if (busy) return false;
  const now = performance.now();
  if (choice === last.choice && now - last.at < BOUNCE_MS) return false;
  last = { choice, at: now };
  return true;
}

function answer(outcome, details = {}) {
  if (!view?.question || !isDeliberate(details.card ?? outcome)) return;
  element.querySelectorAll(".card")[details.card]?.classList.add("chosen");
  const hint = outcome === "all_bad" && !view.comparing ? WRITING_HINT : "";
  const confirmation = (SAVED[outcome] ?? `Saved card ${details.card + 1}`) + hint;
  send("answer", { ticket: view.question.ticket, outcome, ...details }, confirmation);
}

function undo() {
  if (view?.undo && isDeliberate("undo")) send("undo", { ticket: view.undo }, "Undone");
}

function flag() {
  if (!view?.question || busy) return;
  part("note").value = part("flagging").returnValue = "";
  part("flagging").showModal();
}

function onSingleClick(button, action) {
  button.addEventListener("click", (event) => {
    if (event.detail > 1) return;
    if (event.detail) button.blur(); // or a later Space would press it again
    action();
  });
}

// Small models write runs of blank lines, which would push their words out of sight. A mark counts them.
function withFoldedBreaks(text) {
  return text.split(/(^\n+|\n{3,})/).map((piece, index) => {
    if (index % 2 === 0) return piece;
    const fold = document.createElement("i");
    fold.textContent = piece;
    fold.dataset.mark = piece.length > 1 ? `↵×${piece.length}` : "↵";
    return fold;
  });
}

function makeCard(text, card) {
  const [slot, button, key, body, mark] = ["div", "button", "kbd", "span", "small"].map((tag) => document.createElement(tag));
  button.className = "card";
  key.textContent = card + 1;
  body.append(...withFoldedBreaks(text).filter(Boolean));
  body.dir = "auto";
  button.append(key, body);
  mark.textContent = "cut off at the length limit";
  if (view.question.cut[card]) button.append(mark);
  onSingleClick(button, () => answer("pick", { card }));
  slot.append(button);
  if (!view.comparing) slot.append(makeCorrector(card, "Correct it", `Correct ${card + 1}`));
  return slot;
}

function describeProgress({ picks, total, seconds_left: seconds }) {
  const minutes = Math.ceil(seconds / 60);
  const left = minutes > 90 ? `${Math.round(minutes / 60)} h` : `${minutes} min`;
  return `${picks} of ${total}${view.comparing ? " blind comparisons" : ""}${seconds ? ` · about ${left} left` : ""}`;
}

function describeWait({ halted, activity, progress }) {
  if (halted) return `The run was halted by ${halted}`;
  if (activity) return activity;
  if (progress && progress.picks >= progress.total) return "All picks are in for now. Thank you! The Run tab shows what happens next.";
  return "Waiting for the next question…";
}

function render(next) {
  const { question, progress } = next;
  const isNew = !view || question?.ticket !== view.question?.ticket;
  view = next;
  part("instruction").textContent = view.instruction;
  if (part("system-text").textContent !== view.system) part("system-text").textContent = view.system;
  part("system").hidden = !view.system;
  if (document.activeElement !== part("name")) part("name").value = view.name;
  part("name").disabled = view.signed_in;
  part("sign-out").hidden = !view.signed_in;
  part("bar").value = progress ? progress.picks / progress.total : 0;
  part("count").textContent = progress ? describeProgress(progress) : "";
  part("waiting").textContent = describeWait(view);
  part("waiting").hidden = Boolean(question);
  part("question").hidden = !question;
  for (const id of ["write", "skip", "all-bad", "flag"]) part(id).disabled = !question;
  part("write").hidden = view.comparing;
  part("undo").disabled = !view.undo;
  if (isNew) resetEditor(view);
  if (question && isNew) {
    part("question").dataset.ticket = question.ticket;
    part("prompt").textContent = question.prompt;
    part("cards").replaceChildren(...question.cards.map(makeCard));
    part("prompt").scrollTop = part("prompt").scrollHeight; // the replies follow on from its end
    if (part("prompt").getBoundingClientRect().top < 0) part("prompt").scrollIntoView();
  }
}

const BUTTONS = { write, skip: () => answer("skip"), "all-bad": () => answer("all_bad"), undo, flag };
const KEYS = { w: write, s: BUTTONS.skip, a: BUTTONS["all-bad"], u: undo, f: flag };
for (const [id, action] of Object.entries(BUTTONS)) onSingleClick(part(id), action);

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("input, textarea, select, [contenteditable]");
  const isElsewhere = !part("desk").offsetParent || part("flagging").open;
  if (isWriting() && !isElsewhere) return onEditorKey(event);
  if (isTyping || isElsewhere || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.repeat) return void (event.key === "Enter" && event.preventDefault());
  // By the key's place too: on some layouts the digits need Shift.
  const card = Number(/^Digit(\d)$/.exec(event.code)?.[1] ?? event.key) - 1;
  const action = view?.question?.cards[card] === undefined ? KEYS[event.key.toLowerCase()] : () => answer("pick", { card });
  if (!action) return;
  event.preventDefault();
  action();
});

part("flagging").addEventListener("close", ({ target: { returnValue: choice } }) => {
  if (choice) answer("flag", { note: part("note").value, halt: choice === "halt" });
});
part("name").addEventListener("change", ({ target }) => {
  target.blur();
  history.replaceState(null, "", location.pathname); // a ?name= would win at the next refresh
  send("name", { name: target.value }, "");
});

// A question on screen is never replaced unasked: a key press would land on text that nobody read.
(async () => {
  while (element.isConnected) {
    if (!view?.question && !busy) await exchange("screen");
    await pause();
  }
})();
