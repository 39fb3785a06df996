"use strict";
// The job's data, and what all parts of the page use. The job's text reaches the page only as text nodes.

const KINDS = {
  useful: "Useful", starting: "Starting", saving: "Saving", done_again: "Done again",
  stalled: "Stalled", paused: "Paused", recovering: "Recovering", unknown: "Unknown",
};
const $ = (id) => document.getElementById(id);
let timeline = JSON.parse($("data").textContent);
let isSilent = false; // The agent has stopped answering, and the job's end is not known.

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children.filter(Boolean));
  return made;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Text that the reader has selected stays as it is, until the selection goes.
function setText(node, text) {
  if (node.textContent !== text && !isSelected(node)) node.textContent = text;
}

// Gives a parent these children. One that is in its place is not touched, so it keeps focus and selection.
function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

// Returns a function that makes one element for each key, and gives that one from then on.
function keyed(make) {
  const made = new Map();
  return (key) => made.get(key) ?? made.set(key, make(key)).get(key);
}

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds > 0 && seconds < 0.995 ? 2 : 1)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function clock(at, digits = 0) {
  const [whole, fraction] = Math.max(at, 0).toFixed(digits).split(".");
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  const text = `${Math.floor(whole / 3600)}:${two((whole / 60) % 60)}:${two(whole % 60)}`;
  return fraction ? `${text}.${fraction}` : text;
}

const wallClock = (at) => new Date((timeline.header.began + at) * 1000).toLocaleString();
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const mainReason = (incident) => incident.reasons[incident.cause_at ?? 0];
const byName = new Intl.Collator("en", { numeric: true }).compare;

function causeParts(cause, advice = cause?.advice) {
  const blocks = [cause?.detail, cause?.others].map((text) => text && element("pre", text));
  return [...blocks, advice && element("p", element("b", "Try: "), advice)].filter(Boolean);
}
