// The list of incidents, the latest first, and the ways between it and the lanes.

const INCIDENTS_AT_ONCE = 100;
// The list reaches down to this number. New incidents come on top, and push none out.
let oldestListed = null;
const opened = new Set();

const rowFor = keyed((number) => {
  const row = element("details", element("summary", element("time"), element("b"), element("span")), element("div"));
  row.dataset.number = number;
  row.ontoggle = () => fillRow(row, timeline.incidents.find((each) => each.number === number));
  return row;
});

// Adds what is new of an incident to its open row. What is there stays.
function fillRow(row, incident) {
  if (!(row.open && incident)) return;
  // An agent that catches up with the job may give this number to another incident.
  if (row.parts?.first !== incident.reasons[0]) {
    const button = element("button", "Show in the timeline");
    button.onclick = () => showInTimeline(incident.number);
    row.parts = { first: incident.reasons[0], cause: element("div"), reasonFor: keyed((reason) => element("p", reason)), button: element("p", button) };
  }
  const { cause, reasonFor, button } = row.parts, main = incident.cause_at ?? 0;
  if (!cause.children.length) cause.append(...causeParts(incident.cause));
  const others = incident.reasons.map((reason, index) => index !== main && `${index < main ? "Before" : "Then"}: ${reason}`);
  if (incident.stacks) row.parts.stacks ??= element("pre", incident.stacks);
  const when = `In generation ${incident.generation}, at ${wallClock(incident.at)}.`;
  setChildren(row.lastChild, [cause, ...[...others, when].filter(Boolean).map(reasonFor), row.parts.stacks, button].filter(Boolean));
}

function showIncidents() {
  const all = view.incidents;
  oldestListed ??= all.length > INCIDENTS_AT_ONCE ? all.at(-INCIDENTS_AT_ONCE).number : 0;
  const listed = all.filter((each) => each.number >= oldestListed || opened.has(each.number)).reverse();
  for (const incident of listed) {
    const row = rowFor(incident.number), [time, lost, reason] = row.firstChild.children;
    setText(time, clock(incident.at));
    setText(lost, `${duration(incident.lost ?? 0)} lost`);
    setText(reason, mainReason(incident));
    fillRow(row, incident);
  }
  setChildren($("incidents"), listed.map((incident) => rowFor(incident.number)));
  const total = timeline.incident_count, earlier = all.length - listed.length;
  setText($("incidents-title"), total ? `Incidents (${all.length < total ? `${all.length.toLocaleString("en")} of ` : ""}${total.toLocaleString("en")})` : "Incidents");
  setText($("no-incidents"), all.length ? "" : total ? "None to show." : "None.");
  $("more").hidden = !earlier;
  setText($("more"), `Show earlier ones (${earlier.toLocaleString("en")})`);
}

function listMore() {
  const earlier = view.incidents.filter((each) => each.number < oldestListed);
  oldestListed = earlier.at(-INCIDENTS_AT_ONCE)?.number ?? 0;
  showIncidents();
}

function openIncident(number) {
  if (zoom === "incident") zoom = (({ from, to }) => [from, to])(scale());
  chosen = number;
  opened.add(number);
  rowFor(number).open = true;
  showIncidents();
  showLabels();
  draw();
  rowFor(number).firstChild.focus({ preventScroll: true });
  rowFor(number).scrollIntoView({ block: "nearest" });
  $("tip").hidden = true;
}

function showInTimeline(number) {
  [chosen, zoom] = [number, "incident"];
  const lane = view.byHost.get(chosenIncident()?.host);
  if (lane) $("lanes").scrollTop = lane.top + lane.height / 2 - MAX_ROWS_HEIGHT / 2;
  showLabels();
  draw();
  $("lanes").scrollIntoView({ block: "nearest" });
}
