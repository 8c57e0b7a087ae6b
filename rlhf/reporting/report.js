// Filters the rollouts, and reloads the page of a running run without losing the reader's place.
"use strict";
const MOST_MATCHES = 200, RELOAD_MS = 10000, QUIET_MS = 3000;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const texts = new WeakMap();

function textOf(response) {
  if (!texts.has(response)) {
    const parts = [...all(":scope > p", response.closest(".group")), ...all("p, mark", response)];
    texts.set(response, parts.map(part => part.textContent).join("\n").toLowerCase());
  }
  return texts.get(response);
}

function filter(rollouts) {
  const [dataset, least, most, text] = ["dataset", "least", "most", "text"].map(
    name => rollouts.querySelector(`[name=${name}]`)?.value ?? "");
  const isOn = Boolean(dataset || least || most || text);
  const matches = response => {
    const reward = parseFloat(response.dataset.reward);  // NaN if it was not scored, which passes no limit
    return (!dataset || response.dataset.dataset === dataset) && (!least || reward >= +least)
      && (!most || reward <= +most) && (!text || textOf(response).includes(text.toLowerCase()));
  };
  const responses = all("article", rollouts), found = isOn ? responses.filter(matches) : responses;
  // The matches shown are the latest when the reader set the filter, so new ones do not push them out.
  const upTo = +(rollouts.dataset.upTo ?? Infinity), iteration = each => +each.closest("section").dataset.iteration;
  const earlier = found.filter(each => iteration(each) <= upTo).slice(-MOST_MATCHES);
  const shown = new Set(isOn ? [...earlier, ...found.filter(each => iteration(each) > upTo).slice(0, MOST_MATCHES)] : found);
  responses.forEach(response => response.hidden = !shown.has(response));
  all("section, .group", rollouts).forEach(part => part.hidden = !part.querySelector("article:not([hidden])"));
  rollouts.classList.toggle("filtered", isOn);
  rollouts.querySelector("output").textContent = !isOn ? ""
    : `${found.length} of ${responses.length} match` + (shown.size < found.length ? `; ${shown.size} are shown` : "");
}

// Names an element by the nearest id and its position there, which new iterations do not change.
function nameOf(element) {
  const holder = element.closest("[id]:not(svg *)") ?? document.body;
  return [holder.id, element.tagName, all(element.tagName, holder).indexOf(element)];
}

function named([id, tag, index]) {
  const holder = id ? document.getElementById(id) : document.body;
  return index < 0 ? holder : holder && all(tag, holder)[index];
}

const scrolled = new Set();

function place() {
  const inView = each => each.getBoundingClientRect().bottom > 0 && each.getBoundingClientRect().top < innerHeight;
  const landmarks = all("figure, tr, details, h2, section:not([hidden]) article").filter(inView);
  const top = landmarks.find(each => each.tagName === "ARTICLE") ?? landmarks[0], active = document.activeElement;
  return {
    top: top && scrollY > 0 && [nameOf(top), top.getBoundingClientRect().top],
    y: scrollY,
    // A reader of the newest iteration stays on it.
    pinned: all(".rollouts:not(.filtered) section").filter(inView).map(section => section.id),
    upTo: all(".rollouts").map(rollouts => rollouts.dataset.upTo),
    fields: all(".filters [name]").map(field => [field.id, field.value]),
    focus: active.matches(".filters [name]") && [active.id, active.selectionStart, active.selectionEnd],
    open: all("details[open]").map(nameOf),
    scrolled: [...scrolled].map(each => [nameOf(each), each.scrollLeft, each.scrollTop]),
  };
}

function restore(saved) {
  saved.fields.forEach(([id, value]) => document.getElementById(id) && (document.getElementById(id).value = value));
  all(".rollouts").forEach((rollouts, index) => {
    if (saved.upTo[index]) rollouts.dataset.upTo = saved.upTo[index];
    filter(rollouts);
  });
  saved.pinned.forEach(id => {
    const section = document.getElementById(id);
    section?.classList.add("pinned");
    section?.parentElement.classList.add("has-pinned");
  });
  saved.open.forEach(name => named(name)?.setAttribute("open", ""));
  saved.scrolled.forEach(([name, left, top]) => named(name)?.scrollTo(left, top));
  if (saved.focus) {
    const [id, start, end] = saved.focus, field = document.getElementById(id);
    field?.focus({preventScroll: true});
    if (typeof start === "number") field?.setSelectionRange(start, end);
  }
  const top = saved.top && named(saved.top[0]);
  scrollTo(0, top ? scrollY + top.getBoundingClientRect().top - saved.top[1] : saved.y);
}

for (const rollouts of all(".rollouts")) {
  rollouts.querySelector(".filters").hidden = false;
  for (const type of ["input", "change"]) rollouts.addEventListener(type, () => {
    rollouts.dataset.upTo = all("section", rollouts).at(-1).dataset.iteration;
    filter(rollouts);
  });
  rollouts.addEventListener("click", event => {
    if (event.target.closest("a")) all(".pinned, .has-pinned", rollouts).forEach(
      each => each.classList.remove("pinned", "has-pinned"));
  });
}

let lastTouched = 0;
for (const type of ["pointerdown", "keydown", "wheel", "touchmove"]) {
  addEventListener(type, () => lastTouched = Date.now(), {passive: true});
}
addEventListener("scroll", event => event.target instanceof Element && scrolled.add(event.target), true);

// The history entry survives a reload, and works for a page on disk, where storage may not.
if (history.state) {
  const saved = history.state;
  history.replaceState(null, "");
  restore(saved);
  addEventListener("load", () => { restore(saved); history.scrollRestoration = "auto"; });
}

if ("live" in document.body.dataset) {
  const due = Date.now() + RELOAD_MS;
  const timer = setInterval(() => {
    if (Date.now() < Math.max(due, lastTouched + QUIET_MS) || document.hidden || String(getSelection())) return;
    clearInterval(timer);
    history.scrollRestoration = "manual";
    history.replaceState(place(), "");
    location.reload();
  }, 500);
}
