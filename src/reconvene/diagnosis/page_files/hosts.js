// Which hosts and incidents the filter lets through, and the hosts' order and labels.

const MAX_LABEL = 28, MAX_CUTS = 30, LANE = 20, WORKER_LANE = 12, MAX_WORKER_LANES = 32;
let labels = new Map(), order = new Map();
let view = { lanes: [], byHost: new Map(), incidents: [], height: 0 };

const labelOf = (host) => labels.get(host) ?? host;
const ranked = () => [...timeline.hosts].sort((a, b) => b.failures - a.failures || byName(a.name, b.name));

const buttonFor = keyed((host) => {
  const button = element("button", element("span"), element("b"));
  button.dataset.host = button.title = host;
  button.onclick = () => {
    $("filter").value = $("filter").value === `"${host}"` ? "" : `"${host}"`;
    refilter();
  };
  return button;
});

// Drops a domain that all hosts share. From long names it takes the commonest words, while they stay distinct.
function shortLabels(names) {
  const sharesDomain = new Set(names.map((name) => name.replace(/^[^.]*/, ""))).size === 1 && !/^[\d.]*$/.test(names[0]);
  let split = names.map((name) => (sharesDomain ? name.split(".")[0] : name).split(/(?=[._-])/));
  const text = (words) => words.join("").replace(/…+[._-]?/g, "…"), uses = new Map();
  for (const words of split) for (const word of new Set(words)) uses.set(word, (uses.get(word) ?? 0) + 1);
  const commonest = [...uses.keys()].reverse().sort((a, b) => uses.get(b) - uses.get(a)).slice(0, MAX_CUTS);
  for (const cut of commonest.filter((word) => uses.get(word) > 1 || names.length === 1)) {
    const shorter = split.map((words) => (text(words).length > MAX_LABEL ? words.map((word) => (word === cut ? "…" : word)) : words));
    if (new Set(shorter.map(text)).size === names.length && !shorter.some((words) => text(words) === "…")) split = shorter;
  }
  return new Map(names.map((name, index) => [name, text(split[index])]));
}

// Text in quotes is one host. Other text is part of hosts' names or, if it is in none, of a cause.
function filtered() {
  const typed = $("filter").value.trim(), exact = typed.match(/^"(.*)"$/)?.[1], wanted = typed.toLowerCase();
  let hosts = timeline.hosts.filter(({ name }) => (exact === undefined ? name.toLowerCase().includes(wanted) : [name, labelOf(name)].includes(exact)));
  let incidents = timeline.incidents;
  if (typed && !hosts.length) {
    incidents = incidents.filter((each) => each.reasons.some((reason) => reason.toLowerCase().includes(exact ?? wanted)));
    const blamed = new Set(incidents.map((each) => each.host));
    hosts = timeline.hosts.filter(({ name }) => blamed.has(name));
  } else if (typed) {
    const names = new Set(hosts.map(({ name }) => name));
    incidents = incidents.filter((each) => names.has(each.host));
  }
  if ($("troubled").checked) return { hosts: hosts.filter((host) => host.failures), incidents: incidents.filter((each) => each.host) };
  return { hosts, incidents };
}

// While the reader is among the lanes, they keep their order, and new hosts come last.
function arrange({ reorders }) {
  if (labels.size !== timeline.hosts.length) labels = shortLabels(timeline.hosts.map(({ name }) => name));
  if (reorders) order = new Map();
  for (const { name } of ranked()) if (!order.has(name)) order.set(name, order.size);
  const { hosts, incidents } = filtered();
  const most = (host) => host.stays.reduce((workers, stay) => Math.max(workers, stay[2]), 1);
  const showsWorkers = hosts.reduce((sum, host) => sum + most(host), 0) <= MAX_WORKER_LANES;
  let top = 0;
  const lanes = hosts.toSorted((a, b) => order.get(a.name) - order.get(b.name)).map((host) => {
    const workers = showsWorkers ? most(host) : 1, height = Math.max(LANE, workers * WORKER_LANE + 6);
    top += height;
    return { host, workers, top: top - height, height, incidents: [] };
  });
  const byHost = new Map(lanes.map((lane) => [lane.host.name, lane]));
  for (const incident of incidents) byHost.get(incident.host)?.incidents.push(incident);
  view = { lanes, byHost, incidents, height: top };
  showLabels();
}

function showLabels() {
  for (const { host, top, height } of view.lanes) {
    const button = buttonFor(host.name);
    setText(button.firstChild, labelOf(host.name));
    setText(button.lastChild, host.failures ? String(host.failures) : "");
    Object.assign(button.style, { top: `${top}px`, height: `${height}px` });
    button.classList.toggle("chosen", host.name === chosenIncident()?.host);
  }
  setChildren($("labels"), view.lanes.map(({ host }) => buttonFor(host.name)));
  $("hosts").style.height = `${view.height}px`;
  const all = timeline.hosts.length, shown = view.lanes.length;
  setText($("shown"), `${shown < all ? `${shown} of ` : ""}${counted(all, "host")}${all > 1 ? ", most failures first" : ""}`);
  $("rows").setAttribute("aria-label", `The lanes of ${counted(shown, "host")}`);
}
