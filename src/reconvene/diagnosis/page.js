"use strict";
// Text from the job only ever reaches the page as text nodes, or on the canvas.

const GUTTER = 130, RIGHT = 10, TOP = 44, FULL_HEIGHT = 600, MAX_LANE = 18, MAX_HEIGHT = 8000;
const INCIDENTS_AT_ONCE = 100, MAX_NOTES = 500, POLL_MS = 2000;
const $ = (id) => document.getElementById(id);
const canvas = $("timeline");
let timeline = JSON.parse($("data").textContent);
let zoom = null, drag = null, layout = null, listed = INCIDENTS_AT_ONCE, isCutOff = false;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children.filter(Boolean));
  return made;
}

function duration(seconds) {
  if (seconds < 1) return seconds ? `${seconds.toFixed(2)} s` : "0 s";
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function clock(at, digits = 0) {
  const [whole, fraction] = Math.max(at, 0).toFixed(digits).split(".");
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  const text = `${Math.floor(whole / 3600)}:${two((whole / 60) % 60)}:${two(whole % 60)}`;
  return fraction ? `${text}.${fraction}` : text;
}

const workersOf = (span) => span.nodes.reduce((sum, node) => sum + node.workers, 0);

function state() {
  if (timeline.end?.status) return [`ended with status ${timeline.end.status}`, "bad"];
  // Only a node that did not see the job's end gives a reason for its success.
  if (timeline.end) return timeline.end.reason ? ["this node ended with status 0", ""] : ["succeeded", "good"];
  if (isCutOff) return ["no longer answers", "bad"];
  if (timeline.is_live && timeline.stall) return ["stalled", "bad"];
  return timeline.is_live ? ["live", "good"] : ["no end on record", ""];
}

function causeParts(cause) {
  if (!cause) return [];
  const blocks = [cause.detail, cause.others].map((text) => text && element("pre", text));
  return [...blocks, cause.advice && element("p", element("b", "Try: "), cause.advice)].filter(Boolean);
}

function showSummary() {
  const { header, spans, end } = timeline, last = spans.at(-1);
  document.title = `${header.script} · reconvene`;
  $("script").textContent = header.script;
  [$("state").textContent, $("state").className] = state();
  $("origin").textContent = `Job ${header.job}, as seen from ${header.host} since ${new Date(header.began * 1000).toLocaleString()}`;
  const straggler = timeline.notes.findLast((note) => note.event === "straggler");
  $("caveat").textContent = [
    header.dropped && `The ${header.dropped} oldest events were dropped to keep the log small.`,
    timeline.unreadable && `Lines of the log that could not be read: ${timeline.unreadable}.`,
    straggler && `At ${clock(straggler.at)}, ${straggler.text}.`,
  ].filter(Boolean).join(" ");
  $("caveat").hidden = !$("caveat").textContent;
  const figures = {
    "Run time": duration(timeline.now),
    Goodput: timeline.goodput === null ? "–" : `${(100 * timeline.goodput).toFixed(1)}%`,
    "Time lost": duration(timeline.lost),
    Workers: last ? workersOf(last).toLocaleString("en") : "0",
    Generations: String(last ? last.number : 0),
    Restarts: String(timeline.restarts),
  };
  $("figures").replaceChildren(...Object.entries(figures).map(([name, value]) => element("div", element("dt", name), element("dd", value))));
  $("ending").hidden = !(end?.status || end?.reason);
  if (!$("ending").hidden) $("ending").replaceChildren(element("h2", "Why it ended"), element("p", end.reason), ...causeParts(end.cause));
  const notes = timeline.notes.slice(-MAX_NOTES);
  $("notes").hidden = !notes.length;
  $("notes").firstChild.textContent = `What the launcher said (${notes.length < timeline.notes.length ? "the last " : ""}${notes.length})`;
  $("notes").lastChild.textContent = notes.map((note) => `${clock(note.at)}  ${note.text}`).join("\n");
}

// Rows that have not changed stay in place, so a live page keeps what is open or selected.
function showIncidents() {
  const list = $("incidents"), before = new Map([...list.children].map((row) => [row.dataset.key, row]));
  const rows = timeline.incidents.slice(-listed).reverse().map((incident) => {
    const key = `${incident.at} ${incident.reasons.length}`;
    const row = before.get(key) ?? incidentRow(incident);
    row.dataset.key = key;
    row.querySelector("b").textContent = `${duration(incident.until - incident.since)} lost`;
    return row;
  });
  if (!rows.length) list.replaceChildren(element("p", "None."));
  else if (rows.some((row, index) => row !== list.children[index])) list.replaceChildren(...rows);
  $("more").hidden = timeline.incidents.length <= listed;
  $("more").textContent = `Show earlier ones (${timeline.incidents.length - listed})`;
}

function incidentRow(incident) {
  const button = element("button", "Show in the timeline");
  button.onclick = () => {
    const margin = Math.max(incident.until - incident.since, 0.1);
    setZoom([Math.max(incident.since - margin, 0), incident.until + margin]);
    canvas.scrollIntoView({ block: "nearest" });
  };
  const title = element("summary", element("time", clock(incident.at)), element("b"), element("span", incident.reasons[0]));
  const later = incident.reasons.slice(1).map((reason) => element("p", `Then: ${reason}`));
  return element("details", title, ...causeParts(incident.cause), ...later, element("p", button));
}

// A lane is a host's nth worker, so a replacement continues the lane of the one that it replaces.
function ranksByHost(span) {
  const hosts = new Map();
  for (const node of span.nodes) {
    if (!hosts.has(node.host)) hosts.set(node.host, []);
    for (let index = 0; index < node.workers; index++) hosts.get(node.host).push(node.first_rank + index);
  }
  return hosts;
}

function arrange() {
  const spans = timeline.spans.map((span) => ({ ...span, hosts: ranksByHost(span) }));
  const lanes = new Map(), troubled = new Set(timeline.incidents.map((incident) => incident.cause?.host));
  for (const span of spans) for (const [host, ranks] of span.hosts) lanes.set(host, Math.max(lanes.get(host) ?? 0, ranks.length));
  for (const host of lanes.keys()) if (spans.some((span) => !span.hosts.has(host))) troubled.add(host);
  const wanted = $("filter").value.trim().toLowerCase();
  const names = [...lanes.keys()]
    .filter((host) => host.toLowerCase().includes(wanted) && (!$("troubled").checked || troubled.has(host)))
    .sort(new Intl.Collator("en", { numeric: true }).compare);
  const total = names.reduce((sum, host) => sum + lanes.get(host), 0);
  const lane = Math.min(MAX_LANE, Math.max(FULL_HEIGHT / total, Math.min(0.5, MAX_HEIGHT / total)));
  const gap = lane >= 6 ? 6 : lane * total / names.length >= 3 ? 1 : 0;
  let y = TOP;
  const hosts = new Map(names.map((host) => {
    const place = { y, lanes: lanes.get(host) };
    y += place.lanes * lane + gap;
    return [host, place];
  }));
  layout = { spans, hosts, lane, height: Math.max(y, TOP + MAX_LANE) + 4 };
  canvas.setAttribute("aria-label", `A timeline of ${total} workers on ${names.length} hosts`);
}

function scale() {
  const [from, to] = zoom ?? [timeline.header.dropped ? timeline.spans[0]?.start ?? 0 : 0, Math.max(timeline.now, 0.001)];
  const width = canvas.clientWidth - GUTTER - RIGHT;
  return { from, to, width, x: (at) => GUTTER + ((at - from) / (to - from)) * width, at: (x) => from + ((x - GUTTER) / width) * (to - from) };
}

function draw() {
  const ratio = Math.min(devicePixelRatio, 2), pen = canvas.getContext("2d"), time = scale();
  const style = getComputedStyle(canvas), colour = (name) => style.getPropertyValue(`--${name}`);
  canvas.style.height = `${layout.height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, layout.height * ratio];
  pen.scale(ratio, ratio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  drawAxis(pen, time, colour);
  drawHosts(pen, colour);
  pen.beginPath();
  pen.rect(GUTTER, 0, time.width + RIGHT, layout.height);
  pen.clip();
  drawSpans(pen, time, colour);
  drawIncidents(pen, time, colour);
  if (drag) {
    pen.fillStyle = "#8884";
    pen.fillRect(drag.from, 0, drag.to - drag.from, layout.height);
  }
}

function drawAxis(pen, time, colour) {
  const least = ((time.to - time.from) * 90) / time.width;
  const steps = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
  const step = steps.find((each) => each >= least) ?? Math.ceil(least / 43200) * 43200;
  pen.textAlign = "left";
  for (let index = 0; index <= time.width / 90; index++) {
    const at = (Math.ceil(time.from / step) + index) * step, label = clock(at, step < 1 ? 2 : 0);
    if (at > time.to) break;
    pen.fillStyle = colour("rule");
    pen.fillRect(time.x(at), 2, 1, layout.height);
    pen.fillStyle = colour("faint");
    if (time.x(at) + pen.measureText(label).width < canvas.clientWidth - 4) pen.fillText(label, time.x(at) + 4, 9);
  }
}

function drawHosts(pen, colour) {
  Object.assign(pen, { textAlign: "right", fillStyle: colour("faint") });
  pen.fillText("generation", GUTTER - 8, 29);
  pen.fillStyle = colour("ink");
  let free = 0;
  for (const [host, { y, lanes }] of layout.hosts) {
    const middle = y + (lanes * layout.lane) / 2;
    if (middle < free) continue;
    pen.fillText(host.length > 18 ? `…${host.slice(-17)}` : host, GUTTER - 8, middle, GUTTER - 10);
    free = middle + 16;
  }
}

function fillLanes(pen, span, left, right) {
  const { lane } = layout;
  for (const [host, ranks] of span.hosts) {
    const place = layout.hosts.get(host);
    if (!place) continue;
    if (lane < 4) pen.fillRect(left, Math.round(place.y), right - left, Math.round(place.y + ranks.length * lane) - Math.round(place.y));
    else ranks.forEach((_, index) => pen.fillRect(left, place.y + index * lane, right - left, lane - 1));
  }
}

function drawSpans(pen, time, colour) {
  pen.textAlign = "center";
  for (const span of layout.spans.filter((each) => each.end >= time.from && each.start <= time.to)) {
    const [start, working, end] = [span.start, span.working, span.end].map((at) => time.x(Math.min(Math.max(at, time.from), time.to)));
    pen.fillStyle = colour("start");
    fillLanes(pen, span, start, working);
    pen.fillStyle = colour("work");
    fillLanes(pen, span, working, end);
    pen.fillStyle = colour("panel");
    pen.fillRect(start + 1, 20, Math.max(end - start - 2, 0), 18);
    pen.fillStyle = colour("ink");
    const labels = [`${span.number} · ${workersOf(span).toLocaleString("en")} workers`, String(span.number)];
    pen.fillText(labels.find((label) => pen.measureText(label).width < end - start - 6) ?? "", (start + end) / 2, 29.5);
  }
}

function drawIncidents(pen, time, colour) {
  const shown = timeline.incidents.filter((each) => each.until >= time.from && each.since <= time.to);
  const spanOf = (incident) => layout.spans.findLast((span) => span.start <= incident.since);
  // A short loss should be seen, but many of them must not look like a long one.
  const least = Math.min(2, time.width / (20 * shown.length));
  pen.fillStyle = colour("lost");
  for (const incident of shown) {
    const next = layout.spans.find((span) => span.start >= incident.at), left = time.x(incident.since);
    const right = Math.max(time.x(Math.min(incident.until, next?.start ?? Infinity)), left + least);
    fillLanes(pen, spanOf(incident), left, right);
  }
  Object.assign(pen, { fillStyle: colour("fail"), strokeStyle: colour("paper"), lineWidth: 1.5 });
  for (const incident of shown.filter((each) => layout.hosts.has(each.cause?.host))) {
    const { host, rank } = incident.cause, ranks = spanOf(incident).hosts.get(host) ?? [rank];
    const index = rank === null ? (ranks.length - 1) / 2 : ranks.indexOf(rank);
    pen.beginPath();
    pen.arc(time.x(incident.at), layout.hosts.get(host).y + (Math.max(index, 0) + 0.5) * layout.lane - 0.5, shown.length > 40 ? 3.5 : 5.5, 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }
}

function tipAt(x, y) {
  const time = scale(), at = time.at(x), lines = [];
  const [host, place] = [...layout.hosts].find(([, each]) => y >= each.y && y < each.y + each.lanes * layout.lane) ?? [];
  if (!host) return "";
  const span = layout.spans.findLast((each) => each.start <= at);
  const rank = span?.hosts.get(host)?.[Math.floor((y - place.y) / layout.lane)];
  lines.push(x < GUTTER ? host : `${rank === undefined ? host : `rank ${rank} on ${host}, generation ${span.number}`}, at ${clock(at, 1)}`);
  const incident = x >= GUTTER && timeline.incidents.find((each) => x >= time.x(each.since) - 5 && x <= time.x(each.until) + 5);
  if (incident) lines.push(incident.reasons[0], `${duration(incident.until - incident.since)} lost`);
  return lines.join("\n");
}

function setZoom(range) {
  zoom = range;
  $("reset").hidden = !range;
  draw();
}

function show() {
  showSummary();
  showIncidents();
  arrange();
  draw();
}

async function poll() {
  try {
    // The query holds the secret. A cookie would also go to every other port of this host.
    const address = `timeline.json${location.search}`;
    timeline = await (await fetch(address, { signal: AbortSignal.timeout(5 * POLL_MS) })).json();
    isCutOff = false;
  } catch {
    isCutOff = true;
  }
  show();
  if (!timeline.end) setTimeout(poll, POLL_MS);
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  drag = { from: event.offsetX, to: event.offsetX };
};
canvas.onpointermove = (event) => {
  if (drag) {
    drag.to = event.offsetX;
    draw();
  }
  const tip = $("tip");
  tip.textContent = drag ? "" : tipAt(event.offsetX, event.offsetY);
  tip.hidden = !tip.textContent;
  tip.style.left = "0";
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
};
canvas.onpointerup = canvas.onpointercancel = () => {
  const time = scale(), ends = drag ? [drag.from, drag.to].sort((a, b) => a - b) : [0, 0];
  const [from, to] = ends.map((x) => Math.min(Math.max(time.at(x), time.from), time.to));
  drag = null;
  setZoom(ends[1] - ends[0] > 4 && to - from > 0.001 ? [from, to] : zoom);
};
canvas.onpointerleave = () => { $("tip").hidden = true; };
canvas.ondblclick = $("reset").onclick = () => setZoom(null);
$("filter").oninput = $("troubled").onchange = () => { arrange(); draw(); };
$("more").onclick = () => { listed += INCIDENTS_AT_ONCE; showIncidents(); };
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
show();
if (timeline.is_live) setTimeout(poll, POLL_MS);
