// Shows the page, and keeps a live one up to date until it has the job's end.

const MAX_NOTES = 500, SILENT_MS = 6000, ANSWER_MS = 30000, RETRY_MS = 2000;

function show() {
  const lanes = $("lanes"), isRead = lanes.matches(":hover, :focus-within") || lanes.scrollTop > 0;
  // A line that comes or goes above must not move what the reader has scrolled to, or points at.
  const anchor = [...document.querySelectorAll("#incidents [open]")].find((row) => isSelected(row) || row.matches(":hover"))
    ?? (scrollY > 0 && document.querySelector("#incidents :focus, #lanes:hover"));
  const before = anchor && anchor.getBoundingClientRect().top;
  arrange({ reorders: !isRead });
  showSummary();
  showIncidents();
  draw();
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - before);
}

function refilter() {
  oldestListed = null;
  $("lanes").scrollTop = 0;
  arrange({ reorders: true });
  showIncidents();
  draw();
}

// An update has only what has begun since a moment, and the rest is kept.
function update(news) {
  const kept = (name, start) => [...timeline[name].filter((each) => start(each) < news.since), ...news[name]];
  timeline = {
    ...news,
    spans: kept("spans", ([start]) => start),
    generations: kept("generations", ([start]) => start),
    notes: kept("notes", ([at]) => at).slice(-MAX_NOTES),
    incidents: kept("incidents", (incident) => incident.since),
  };
}

// The query holds the secret. A cookie would also go to every other port of this host.
function ask(path, fields) {
  return fetch(`${path}${location.search}&${new URLSearchParams(fields)}`, { signal: AbortSignal.timeout(ANSWER_MS) });
}

async function follow() {
  const { viewer } = timeline;
  while (timeline.viewer) {
    const overdue = setTimeout(() => ((isSilent = !timeline.end), show()), SILENT_MS);
    const answer = await ask("timeline.json", { viewer, since: timeline.settled, revision: timeline.revision }).catch(() => null);
    clearTimeout(overdue);
    const news = answer?.ok && (await answer.json().catch(() => null));
    if (news) update(news);
    isSilent = !(news || timeline.end);
    show();
    // Another job has taken the port, or this one is over.
    if (!news && (answer?.status === 403 || timeline.end)) return;
    if (!news) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
  await ask("done", { viewer }).catch(() => null);
}

followPointer($("axis"));
followPointer($("rows"));
$("lanes").onscroll = () => drawRows(scale());
$("filter").oninput = $("troubled").onchange = refilter;
$("reset").onclick = () => {
  [zoom, chosen, $("filter").value, $("troubled").checked] = [null, null, "", false];
  refilter();
};
$("more").onclick = listMore;
$("notes").ontoggle = showNotes;
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => draw();
show();
if (timeline.viewer) follow();
