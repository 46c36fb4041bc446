// What every part of the page shares: calls to the server, notices, and drawing what comes back.

const PATIENCE_MS = 8000;
const SAID_MS = 4000;
const drawn = new WeakMap(); // each element's HTML as the server sent it
let pageId = "";
let saidTimer;

export const part = (id) => document.getElementById(id);
export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));
export const isOnScreen = (element) => Boolean(element.offsetParent);

export function address(route, query = {}) {
  const run = new URLSearchParams(location.search).get("run");
  return `${route}?${new URLSearchParams(run ? { run, ...query } : query)}`;
}

export function identifyPage(id) {
  pageId = id;
}

// Throws if the server is out of reach or hangs. Never returns if the page has to go.
export async function call(url, options = {}) {
  const headers = { "X-Page": pageId, ...options.headers };
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS), ...options, headers });
  if (response.status >= 502) throw new Error("a proxy cannot reach the app");
  if (response.status !== 401 && response.status !== 410) return response;
  dispatchEvent(new Event("leaving"));
  location.reload(); // to the sign-in form, or to the run that is now at this address
  return new Promise(() => {});
}

export async function reasonOf(response) {
  return (await response.json().catch(() => ({}))).detail ?? "the app met an error";
}

export function notify(id, message) {
  part(id).textContent = message;
  part(id).hidden = !message;
}

export function say(message) {
  notify("said", message);
  clearTimeout(saidTimer);
  saidTimer = setTimeout(() => notify("said", ""), SAID_MS + 40 * message.length);
}

export function openTab(title) {
  [...document.querySelectorAll("#tabs [role=tab]")].find((tab) => tab.textContent.trim() === title)?.click();
}

// Replaces only the children that have changed, so that typing, focus and scrolling in the others survive.
export function draw(container, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const old = new Map([...container.children].map((child) => [drawn.get(child), child]));
  const children = [...template.content.children].map((child) => {
    drawn.set(child, child.outerHTML);
    return old.get(child.outerHTML) ?? child;
  });
  for (const child of [...container.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => container.children[index] === child || container.insertBefore(child, container.children[index]));
}
