// Keeps a page current. The server renders everything; this asks again, and changes what differs.
// It holds no connection open, since a browser has only six for all its tabs.
"use strict";

const POLL_MS = 1500;
const CHECK_MS = 10000; // on a page that does not update, for who is signed in
const DRAFT_MS = 200;
const PATIENCE_MS = 15000;
const SENDING_MS = 60000;
const GUARD_MS = 700;
const FORM_BYTES = 8 * 1024 * 1024;
const UNITS = [[86400 * 2, 86400, "day"], [5400, 3600, "hour"], [90, 60, "minute"], [0, 1, "second"]];

const page = document.body.dataset;
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const absolute = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// What the server cannot know

function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const seconds = (date - Date.now()) / 1000;
    const [, length, unit] = UNITS.find(([from]) => Math.abs(seconds) >= from);
    time.title = absolute.format(date);
    const text = "relative" in time.dataset ? relative.format(Math.round(seconds / length), unit) : time.title;
    if (time.textContent !== text) time.textContent = text;
  }
  for (const input of root.querySelectorAll("[data-zone]")) {
    input.value = absolute.resolvedOptions().timeZone;
    delete input.dataset.zone;
  }
  for (const button of root.querySelectorAll("[data-add]")) button.hidden = false;
}

// Changing the page without disturbing its reader

function keyOf(element) {
  const names = ["id", "action", "data-version", element.hasAttribute("id") ? "" : "class"];
  return [element.localName, ...names.map((name) => element.getAttribute(name))].join(" ");
}

function morph(old, fresh) {
  if (old.matches("form, [data-draft]") || old.isEqualNode(fresh)) return; // they hold what was typed or streamed
  if (old.dataset.state !== fresh.dataset.state) old.style.minHeight = `${old.offsetHeight}px`; // a card keeps its room
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "style" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(old, fresh) {
  const spare = new Map();
  for (const child of old.children) {
    const key = keyOf(child);
    if (!spare.has(key)) spare.set(key, []);
    spare.get(key).push(child);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = node.nodeType === Node.ELEMENT_NODE && spare.get(keyOf(node))?.shift();
    if (twin) morph(twin, node);
    return twin || node;
  });
  const kept = new Set(wanted);
  for (const node of [...old.childNodes]) if (!kept.has(node)) node.remove();
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

// A button that has just slid under a finger or a pointer takes no press for a moment.
function guardingButtons(change) {
  const buttons = () => [...document.querySelectorAll("#live form[method=post] button")];
  const tops = new Map(buttons().map((it) => [it, it.getBoundingClientRect().top]));
  change();
  for (const button of buttons()) {
    if (Math.abs(button.getBoundingClientRect().top - tops.get(button)) < 8 || button.closest("#composer")) continue;
    button.ariaDisabled = "true";
    setTimeout(() => (button.ariaDisabled = null), GUARD_MS);
  }
}

function followingTheEnd(change) {
  const root = document.documentElement;
  const isAtTheEnd = root.scrollHeight - root.scrollTop - root.clientHeight < 80;
  change();
  if (isAtTheEnd && document.querySelector("[data-follow]")) root.scrollTop = root.scrollHeight;
}

function show(fresh) {
  localize(fresh);
  document.title = fresh.title;
  guardingButtons(() => followingTheEnd(() => {
    for (const id of ["sections", "live"]) morph(document.getElementById(id), fresh.getElementById(id));
  }));
}

// Asking again

function say(text, label, href) {
  const banner = document.getElementById("stopped");
  banner.hidden = !text;
  if (!text || banner.firstChild?.textContent === text) return;
  banner.replaceChildren(text);
  if (label) banner.append(Object.assign(document.createElement("a"), { href, textContent: label }));
}

const ask = (url, headers) => fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
const pageIn = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
let currentAt = new Date();

function sayStopped(why) {
  const what = page.live ? `This page stopped updating at ${currentAt.toLocaleTimeString()}` : "The console does not answer";
  say(`${what}${why ? `: ${why}` : ""}. Trying again.`);
}

function isStillTheirs(person) {
  if (person !== page.person) {
    say(`This page was shown to ${page.person}, and this browser is now signed in as ${person}. `, "Load it again", page.live ?? location.href);
  }
  return person === page.person;
}

async function refresh() {
  const response = await ask(page.live ?? "/api/me", { "If-None-Match": page.stamp ?? "" });
  if (response.status === 401) {
    const next = page.live ?? location.pathname + location.search;
    return say("You are signed out, so this page has stopped. ", "Sign in", `/sign-in?${new URLSearchParams({ next })}`);
  }
  if (!page.live) {
    if (!response.ok) return sayStopped();
    if (!isStillTheirs((await response.json()).name)) return;
  } else if (response.status !== 304) {
    const fresh = await pageIn(response);
    if (response.status >= 500 || !fresh.getElementById("sections")) return sayStopped(fresh.getElementById("why")?.textContent);
    if (!isStillTheirs(fresh.body.dataset.person)) return;
    show(fresh); // also a refusal: what was erased, or is no longer theirs to see, must go
    page.stamp = fresh.body.dataset.stamp ?? "";
    page.live = fresh.body.dataset.live ?? page.live;
  }
  currentAt = new Date();
  say(null);
}

let isInAHurry = false;
let wake = () => {};

function hurry() {
  isInAHurry = true;
  wake();
}

async function keepCurrent() {
  const pause = page.live || "retry" in page ? POLL_MS : CHECK_MS;
  for (;;) {
    if (!isInAHurry) await new Promise((resolve) => setTimeout((wake = resolve), pause));
    isInAHurry = false;
    if (document.hidden) continue;
    await ("retry" in page ? retry() : refresh()).catch(() => sayStopped());
    localize(document);
  }
}

async function retry() {
  if ((await ask(location.href)).status !== 503) location.reload();
}

async function followDraft(draft) {
  const [step, text] = [Number(draft.dataset.step), draft.querySelector(".text")];
  for (let cursor = ""; draft.isConnected; await sleep(DRAFT_MS)) {
    if (document.hidden || !document.getElementById("stopped").hidden) continue;
    const news = await ask(`${draft.dataset.draft}&cursor=${cursor}`).then((it) => it.json()).catch(() => null);
    cursor = news?.cursor ?? cursor;
    followingTheEnd(() => {
      for (const chunk of news?.chunks.filter((it) => it.step === step) ?? []) {
        if (chunk.type === "text") text.append(chunk.text);
        if (chunk.type === "discard") text.textContent = "";
      }
    });
    if (news?.done || news?.chunks.some((it) => it.step > step)) hurry();
  }
}

async function followDrafts() {
  for (;;) {
    const draft = document.querySelector("[data-draft]");
    await (draft ? followDraft(draft) : sleep(DRAFT_MS));
  }
}

// Forms

function addItem(list) {
  const template = list.querySelector(":scope > template");
  const [pattern, name] = [`"${list.dataset.list}.#`, `"${list.dataset.list}.${list.dataset.next++}`];
  template.insertAdjacentHTML("beforebegin", template.innerHTML.replaceAll(pattern, name));
  localize(list);
  template.previousElementSibling.querySelector("input, select, textarea")?.focus();
}

function refuse(form, why) {
  form.querySelector(".refusal")?.remove();
  if (!why) return;
  const note = Object.assign(document.createElement("p"), { className: "banner bad text refusal", role: "alert", textContent: why });
  form.prepend(note);
  note.scrollIntoView({ block: "nearest" });
}

function renewKey(form) {
  form.querySelector("[name=key]").value = crypto.getRandomValues(new Uint32Array(4)).join("-");
  delete form.dataset.unsure;
}

// While an earlier try may have been carried out, the form keeps its key, so that the next is known for the same.
async function showRefusal(form, response) {
  const fresh = await pageIn(response);
  let why = (fresh.getElementById("why") ?? fresh.querySelector("[role=alert]"))?.textContent;
  if (response.status >= 500) {
    form.dataset.unsure = "";
  } else if (why?.startsWith("request_id:")) {
    why = "An earlier try, with other values, did arrive, so this one did nothing. See what came of that before you send it again.";
    renewKey(form);
  } else if (!("unsure" in form.dataset)) {
    renewKey(form);
  }
  refuse(form, why || `The console answered with the status ${response.status}.`);
}

function clear(form, sent) {
  const message = form.querySelector("[name=prompt]");
  const typedSince = message?.value.startsWith(sent.get("prompt")) ? message.value.slice(sent.get("prompt").length) : message?.value;
  form.reset();
  if (message) Object.assign(message, { value: typedSince, required: true });
}

// The page stays unless the form is accepted, so that nothing that was typed is lost.
async function send(form, action) {
  const body = new FormData(form);
  if ([...body.values()].reduce((bytes, it) => bytes + (it.size ?? it.length), 0) > FORM_BYTES) {
    return refuse(form, "Nothing was sent: a form with its files may have 8 MiB.");
  }
  const headers = { "Perdure-Script": "yes" };
  const response = await fetch(action, { method: "POST", body, headers, signal: AbortSignal.timeout(SENDING_MS) });
  if (!response.ok) return showRefusal(form, response);
  const next = new URL(response.headers.get("Location"), location.href);
  const back = body.get("back");
  renewKey(form);
  refuse(form, null);
  if (!back || next.href.split("#")[0] !== new URL(back, location.href).href.split("#")[0]) {
    location.assign(next);
    return sleep(PATIENCE_MS); // it stays busy, or a second press would act again
  }
  clear(form, body);
  if (next.hash === "#end") scrollTo(0, document.documentElement.scrollHeight);
  hurry();
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-add]")) addItem(target.closest("[data-list]"));
});
document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-instead]")) target.form.noValidate = Boolean(target.value.trim());
  if (target.matches("#composer [type=file]")) target.form.elements.prompt.required = !target.files.length;
});
document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (!form.querySelector("[name=key]")) return;
  event.preventDefault();
  const [needed, question] = [form.elements[submitter?.dataset.needs], form.dataset.confirm];
  if (needed && !needed.value.trim()) {
    refuse(form, `Please give a ${submitter.dataset.needs}.`);
    return needed.focus();
  }
  if (form.ariaBusy || (question && !confirm(question))) return;
  form.ariaBusy = "true";
  await send(form, submitter?.getAttribute("formaction") ?? form.getAttribute("action")).catch(() => {
    form.dataset.unsure = "";
    refuse(form, "The console did not answer, so this may or may not have arrived. It is safe to try again from here.");
  });
  form.ariaBusy = null;
});
document.addEventListener("keydown", (event) => {
  const hasKeyboard = matchMedia("(hover: hover)").matches || event.ctrlKey || event.metaKey;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
  if (event.target.matches("#composer textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});
document.addEventListener("visibilitychange", () => hurry());

localize(document);
if (document.querySelector("[data-follow]") && ["", "#end"].includes(location.hash)) {
  addEventListener("load", () => scrollTo(0, document.documentElement.scrollHeight));
  if (matchMedia("(hover: hover)").matches) setTimeout(() => document.querySelector("#composer textarea")?.focus());
}
keepCurrent();
if (document.getElementById("transcript")) followDrafts();
