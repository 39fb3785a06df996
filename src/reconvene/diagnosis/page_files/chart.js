// Draws the job's lane and the hosts' lanes that are in view, and tells what is under the pointer.

const RIGHT = 10, AXIS_HEIGHT = 78, JOB_TOP = 42, JOB_HEIGHT = 28, MAX_ROWS_HEIGHT = 400, REACH = 7;
const strip = document.createElement("canvas");
// A zoom is two times, or "incident" for the chosen one, which may still grow.
let zoom = null, chosen = null, drag = null, dots = new Map();

const chosenIncident = () => (chosen === null ? undefined : timeline.incidents.find((each) => each.number === chosen));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function scale() {
  let [from, to] = Array.isArray(zoom) ? zoom : [0, Math.max(timeline.overview.seconds, 0.001)];
  const incident = zoom === "incident" && chosenIncident();
  if (incident) {
    const margin = Math.max((incident.until - incident.since) / 2, 0.1);
    [from, to] = [Math.max(incident.since - margin, 0), incident.until + margin];
  }
  const width = Math.max($("axis").clientWidth - RIGHT, 1);
  return { from, to, width, x: (at) => ((at - from) / (to - from)) * width, at: (x) => from + (x / width) * (to - from) };
}

function penOf(canvas, height) {
  const ratio = Math.min(devicePixelRatio, 2), pen = canvas.getContext("2d");
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, height * ratio];
  pen.scale(ratio, ratio);
  return Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", imageSmoothingEnabled: false });
}

// Each column of pixels is divided by what its time has gone to, so many short losses are drawn at their sum.
function drawStrip(time) {
  const shares = Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, new Float64Array(time.width)]));
  for (const [start, end, seconds] of timeline.spans) {
    const left = Math.max(time.x(start), 0), right = Math.min(time.x(end), time.width);
    for (let x = Math.floor(left); x < right; x++) {
      const part = (Math.min(right, x + 1) - Math.max(left, x)) / (end - start);
      for (const kind in seconds) shares[kind][x] += part * seconds[kind];
    }
  }
  [strip.width, strip.height] = [time.width, JOB_HEIGHT];
  const pen = strip.getContext("2d"), kinds = Object.keys(KINDS).reverse(), colours = kinds.map(colour);
  const owed = kinds.map(() => 0); // What rounding has left out is drawn in the next column that has this kind.
  for (let x = 0; x < time.width; x++) {
    const here = [...kinds.keys()].filter((index) => shares[kinds[index]][x] > 0);
    const rows = kinds.map(() => 0);
    for (const index of here) owed[index] += shares[kinds[index]][x] * JOB_HEIGHT;
    for (let row = 0; here.length && row < JOB_HEIGHT; row++) {
      const most = here.reduce((best, index) => (owed[index] > owed[best] ? index : best));
      owed[most]--;
      rows[most]++;
    }
    let y = 0;
    for (const index of here) {
      pen.fillStyle = colours[index];
      pen.fillRect(x, y, 1, rows[index]);
      y += rows[index];
    }
  }
}

function ticks(time) {
  const least = ((time.to - time.from) * 90) / time.width;
  const steps = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
  const step = steps.find((each) => each >= least) ?? Math.ceil(least / 43200) * 43200;
  const all = Array.from({ length: time.width / 90 + 1 }, (_, index) => (Math.ceil(time.from / step) + index) * step);
  return all.filter((at) => at <= time.to).map((at) => [time.x(at), clock(at, step < 1 ? 2 : 0)]);
}

function drawAxis(time) {
  const pen = penOf($("axis"), AXIS_HEIGHT), [rule, faint, panel, ink] = ["rule", "faint", "panel", "ink"].map(colour);
  for (const [x, label] of ticks(time)) {
    pen.fillStyle = rule;
    pen.fillRect(x, 2, 1, AXIS_HEIGHT);
    pen.fillStyle = faint;
    if (x + pen.measureText(label).width < time.width) pen.fillText(label, x + 4, 9);
  }
  pen.textAlign = "center";
  for (const [start, end, number, workers] of timeline.generations) {
    const left = Math.max(time.x(start), 0), right = Math.min(time.x(end ?? timeline.overview.seconds), time.width);
    if (right - left < 3) continue;
    pen.fillStyle = panel;
    pen.fillRect(left + 1, 20, right - left - 2, 18);
    pen.fillStyle = ink;
    const labels = [`${number} · ${counted(workers, "worker")}`, String(number)];
    pen.fillText(labels.find((label) => pen.measureText(label).width < right - left - 6) ?? "", (left + right) / 2, 29.5);
  }
  pen.drawImage(strip, 0, JOB_TOP);
  const blameless = view.incidents.filter((each) => !each.host);
  drawDots($("axis"), pen, blameless.map((incident) => ({ incident, x: time.x(incident.at), y: JOB_TOP + JOB_HEIGHT + 3 })), time);
}

function drawRows(time) {
  const height = Math.min(view.height, MAX_ROWS_HEIGHT), pen = penOf($("rows"), height);
  const scrolled = Math.min($("lanes").scrollTop, view.height - height), found = [];
  for (const lane of view.lanes.filter(({ top, height: own }) => top + own > scrolled && top < scrolled + height)) {
    const top = lane.top - scrolled + 3, each = (lane.height - 6) / lane.workers;
    for (const [start, end, workers] of lane.host.stays) {
      const left = Math.max(Math.floor(time.x(start)), 0), right = Math.min(Math.ceil(time.x(end ?? time.to)), time.width);
      for (let worker = 0; left < right && worker < Math.min(workers, lane.workers); worker++) {
        pen.drawImage(strip, left, 0, right - left, JOB_HEIGHT, left, top + worker * each, right - left, each - (lane.workers > 1));
      }
    }
    for (const incident of lane.incidents) {
      const place = lane.workers > 1 ? incident.worker ?? (lane.workers - 1) / 2 : 0;
      found.push({ incident, x: time.x(incident.at), y: top + (place + 0.5) * each });
    }
  }
  drawDots($("rows"), pen, found, time);
}

function drawDots(canvas, pen, found, time) {
  const shown = found.filter(({ x }) => x >= 0 && x <= time.width + 0.5), radius = shown.length > 60 ? 3.5 : 5;
  const [bad, faint, paper, ink] = ["bad", "faint", "paper", "ink"].map(colour);
  dots.set(canvas, shown);
  const disc = ({ x, y }, size, fillStyle) => {
    Object.assign(pen, { fillStyle }).beginPath();
    pen.arc(x, y, size, 0, 2 * Math.PI);
    pen.fill();
  };
  // All rims come first, or a row of many dots would be mostly rim.
  for (const [group, rim, more] of [[shown, paper, 0], [shown.filter((dot) => dot.incident.number === chosen), ink, 1]]) {
    for (const dot of group) disc(dot, radius + 1 + 2 * more, rim);
    for (const dot of group) disc(dot, radius + more - 0.5, dot.incident.host || dot.incident.cause ? bad : faint);
  }
  if (drag) {
    pen.fillStyle = "#8884";
    pen.fillRect(drag.from, 0, drag.to - drag.from, canvas.clientHeight);
  }
}

function draw({ hasMoved = true } = {}) {
  const time = scale();
  if (hasMoved) drawStrip(time);
  drawAxis(time);
  drawRows(time);
  $("axis").setAttribute("aria-label", `The job from ${clock(time.from, 1)} to ${clock(time.to, 1)}`);
  $("reset").disabled = !(zoom || $("filter").value || $("troubled").checked);
}

function laneAt(canvas, y) {
  const top = y + Math.min($("lanes").scrollTop, view.height - canvas.clientHeight);
  return canvas === $("rows") ? view.lanes.find((lane) => top >= lane.top && top < lane.top + lane.height) : undefined;
}

// Returns the incidents whose dots are near, the nearest first. Only the lane under the pointer counts.
function incidentsAt(canvas, x, y) {
  const host = laneAt(canvas, y)?.host.name, distance = (dot) => Math.hypot(dot.x - x, dot.y - y);
  const near = dots.get(canvas).filter((dot) => dot.incident.host === host && distance(dot) <= REACH);
  return near.sort((a, b) => distance(a) - distance(b)).map((dot) => dot.incident);
}

function tipAt(canvas, x, y) {
  const [incident, ...others] = incidentsAt(canvas, x, y), at = scale().at(x), lane = laneAt(canvas, y);
  if (incident) {
    const more = others.length && `${counted(others.length, "more incident")} here; zoom in`;
    return [`${clock(incident.at, 1)} ${incident.host ?? ""}`, mainReason(incident), `${duration(incident.lost ?? 0)} lost`, more].filter(Boolean).join("\n");
  }
  const span = timeline.spans.findLast(([start, end]) => start <= at && at < end);
  if (!span) return "";
  const where = `${clock(at, 1)} ${lane?.host.name ?? ""}\n${wallClock(at)}`;
  if (lane && !lane.host.stays.some(([start, end]) => start <= at && at <= (end ?? Infinity))) return `${where}\nNo workers in the job`;
  return [where, ...Object.entries(span[2]).map(([kind, seconds]) => `${KINDS[kind]}: ${duration(seconds)}`)].join("\n");
}

function setZoom(range) {
  zoom = range;
  draw();
}

function followPointer(canvas) {
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    drag = { from: event.offsetX, to: event.offsetX };
  };
  canvas.onpointermove = ({ offsetX, offsetY, clientX, clientY }) => {
    if (drag) {
      drag.to = offsetX;
      draw({ hasMoved: false });
    }
    const tip = $("tip");
    tip.textContent = drag ? "" : tipAt(canvas, offsetX, offsetY);
    tip.hidden = !tip.textContent;
    tip.style.left = "0";
    tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
    canvas.classList.toggle("on-dot", incidentsAt(canvas, offsetX, offsetY).length > 0);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const time = scale(), ends = drag ? [drag.from, drag.to].sort((a, b) => a - b) : [0, 0];
    const [from, to] = ends.map((x) => Math.min(Math.max(time.at(x), time.from), time.to));
    const isClick = ends[1] - ends[0] <= 4, [incident] = incidentsAt(canvas, event.offsetX, event.offsetY);
    drag = null;
    if (isClick && incident && event.type === "pointerup") openIncident(incident.number);
    else setZoom(!isClick && to - from > 0.001 ? [from, to] : zoom);
  };
  canvas.onpointerleave = () => { $("tip").hidden = true; };
  canvas.ondblclick = () => setZoom(null);
}
