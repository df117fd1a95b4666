// Keeps a page current. The server renders everything; this swaps in the parts whose version has changed.
"use strict";

const UNITS = [[86400 * 2, 86400, "day"], [5400, 3600, "hour"], [90, 60, "minute"], [0, 1, "second"]];
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

function showTimes() {
  for (const time of document.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const seconds = (date - Date.now()) / 1000;
    const [, length, unit] = UNITS.find(([from]) => Math.abs(seconds) >= from);
    time.title = date.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
    const text = "relative" in time.dataset ? relative.format(Math.round(seconds / length), unit) : time.title;
    if (time.textContent !== text) time.textContent = text;
  }
}

async function fetchPage(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function replace(old, fresh) {
  const [before, after] = [old, fresh].map((it) => [...it.querySelectorAll("details, summary, a, button")]);
  const focused = before.indexOf(document.activeElement);
  before.forEach((it, index) => it.open && after[index]?.tagName === "DETAILS" && (after[index].open = true));
  old.replaceWith(fresh);
  if (after[focused]?.textContent === before[focused]?.textContent) after[focused]?.focus({ preventScroll: true });
}

// A card keeps its place, and a new one goes last, so that nothing slides under a finger that is about to tap.
async function merge(area, fresh) {
  const wanted = new Map([...fresh.children].map((it) => [it.dataset.key, it]));
  const isInbox = area.classList.contains("cards");
  for (const old of [...area.children]) {
    const twin = wanted.get(old.dataset.key);
    if (twin?.dataset.version === old.dataset.version && twin) wanted.set(old.dataset.key, old);
    else if (twin) replace(old, twin);
    else if (isInbox && old.matches("article")) await retire(old, wanted.has("more"));
    else old.remove();
  }
  let previous = null;
  for (const part of wanted.values()) {
    if (!area.contains(part)) isInbox || !previous ? area.append(part) : previous.after(part);
    previous = part;
  }
}

async function retire(card, isPartial) {
  if (!card.querySelector("form")) return;
  const height = card.offsetHeight;
  if (card.dataset.gone) {
    const outcome = (await fetchPage(card.dataset.gone)).querySelector("article");
    if (outcome.dataset.version === "pending") return;
    card.replaceWith(outcome);
    card = outcome;
  } else if (!isPartial) {
    const note = Object.assign(document.createElement("p"), { className: "banner", textContent: "No longer in doubt." });
    card.querySelector("form").replaceWith(note);
  }
  card.style.minHeight = `${height}px`;
}

let reply = null;

function followReply() {
  const box = document.querySelector("[data-stream]");
  if (box === reply?.box) return;
  reply?.source.close();
  reply = box && { box, source: new EventSource(box.dataset.stream) };
  reply?.source.addEventListener("end", ({ target }) => target.close());
  reply?.source.addEventListener("chunk", ({ data }) => {
    const chunk = JSON.parse(data);
    const text = box.querySelector(".text");
    if (chunk.step !== Number(box.dataset.after) + 1) return;
    if (chunk.type === "text") text.append(chunk.text);
    if (chunk.type === "discard") text.textContent = "";
    box.hidden = !text.textContent;
  });
}

function follow(area) {
  const offline = document.getElementById("offline");
  const source = new EventSource(area.dataset.live);
  let queue = Promise.resolve();
  const refresh = async () => {
    await merge(area, (await fetchPage(location.href)).querySelector("[data-live], .cards"));
    offline.hidden = true;
    showTimes();
    followReply();
  };
  const lost = () => {
    offline.hidden = false;
    source.close();
    setTimeout(() => refresh().then(() => follow(area), lost), 3000);
  };
  source.addEventListener("change", () => (queue = queue.then(refresh).catch(() => source.readyState < 2 && lost())));
  source.addEventListener("problem", lost);
  source.addEventListener("error", () => {
    if (source.readyState === EventSource.CLOSED) lost();
    else setTimeout(() => source.readyState === EventSource.CONNECTING && lost(), 4000);
  });
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
document.addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
  if (key === "Enter" && (ctrlKey || metaKey) && target.name === "prompt") target.form.requestSubmit();
});
showTimes();
setInterval(showTimes, 15000);
followReply();
document.querySelectorAll("[data-live]").forEach(follow);
