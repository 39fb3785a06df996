// The top of the page: the job's state, its figures, and why it has ended.

const noticeFor = keyed(() => element("p"));
const tileFor = keyed((name) => element("div", element("dt", name), element("dd", element("b"), element("small"))));
const noteFor = keyed((key) => element("div", key.slice(key.indexOf(" ") + 1)));
const kindFor = keyed((kind) => {
  const item = element("li", element("span", KINDS[kind]), element("b"), element("small"));
  item.dataset.kind = kind;
  item.style.setProperty("--swatch", `var(--${kind})`);
  return item;
});

const hasOutcome = () => ["succeeded", "failed"].includes(timeline.overview.state);
const isCurrent = () => hasOutcome() || (timeline.viewer && !isSilent);

function showSummary() {
  const { header, overview } = timeline;
  const state = isCurrent() ? overview.state : `last seen ${overview.state}`;
  document.title = `${header.script} · ${state} · reconvene`;
  setText($("script"), header.script);
  setText($("state"), state);
  $("state").className = $("reason").className = isCurrent() ? timeline.tone : "";
  setText($("reason"), overview.reason);
  const source = timeline.logs > 1 ? `from ${timeline.logs} logs` : `as seen from ${header.host}`;
  setText($("origin"), `Job ${header.job}, since ${wallClock(0)}, ${source}`);
  showNotices();
  showFigures();
  showTime();
  showEnding();
  showNotes();
}

function showNotices() {
  const { overview, end } = timeline, last = wallClock(overview.seconds);
  const notices = {
    silent: isSilent && `The agent on ${timeline.header.host} has not answered since ${last}, and did not say that the job had ended. Try \`reconvene status\` on another node, or \`reconvene report\`.`,
    left: end?.job === "goes_on" && `The agent on ${timeline.header.host} left the job at ${last}: ${end.reason}. The other nodes' logs have the rest.`,
    unfinished: !end && !timeline.viewer && `The log ends at ${last}. The job still ran then, or its agents were killed.`,
    straggler: isCurrent() && overview.straggler && `${overview.straggler}.`,
    storage: overview.checkpoints?.error,
    dropped: timeline.header.dropped && `The oldest events were dropped to keep the log small. ${timeline.header.version < 2 ? `All figures are for the time since ${wallClock(0)}.` : "The figures still count them, and their time is drawn as its sums."}`,
    unreadable: timeline.unreadable && `${counted(timeline.unreadable, "line")} of the log could not be read.`,
  };
  const shown = Object.keys(notices).filter((name) => notices[name]);
  for (const name of shown) setText(noticeFor(name), notices[name]);
  setChildren($("notices"), shown.map(noticeFor));
}

function showFigures() {
  const [goodput, ...others] = timeline.figures, workers = timeline.generations.at(-1)?.[3] ?? 0;
  const figures = [
    goodput,
    ["run time", duration(timeline.overview.seconds), `${counted(workers, "worker")}; ${counted(timeline.generation_count, "generation")}, ${counted(timeline.restarts, "restart")}`],
    ...others.filter(([name]) => isCurrent() || name !== "a failure now"),
  ];
  const [worst] = ranked();
  if (worst?.failures && timeline.hosts.length > 1) figures.push(["most failures", labelOf(worst.name), counted(worst.failures, "failure")]);
  for (const [name, value, note] of figures) {
    setText(tileFor(name).querySelector("b"), value);
    setText(tileFor(name).querySelector("small"), note);
  }
  setChildren($("figures"), figures.map(([name]) => tileFor(name)));
}

function showTime() {
  const { time, seconds } = timeline.overview;
  for (const kind in KINDS) {
    setText(kindFor(kind).querySelector("b"), duration(time[kind]));
    setText(kindFor(kind).querySelector("small"), `${(seconds ? (100 * time[kind]) / seconds : 0).toFixed(1)}%`);
  }
  setChildren($("time"), Object.keys(KINDS).map(kindFor));
}

function showEnding() {
  const { end, overview } = timeline;
  if (overview.state !== "failed" || !$("ending").hidden) return;
  $("ending").hidden = false;
  $("ending").append(element("h2", `It ended with status ${end.status}`), ...causeParts(end.cause, end.advice || end.cause?.advice));
  // A traceback says most at its end.
  for (const block of $("ending").querySelectorAll("pre:first-of-type")) block.scrollTop = block.scrollHeight;
}

function showNotes() {
  const { notes } = timeline;
  $("notes").hidden = !notes.length;
  setText($("notes").firstChild, `What the launcher said (${notes.length < MAX_NOTES ? "" : "the last "}${notes.length})`);
  const keys = new Set(notes.map(([at, text]) => `${at} ${clock(at)}  ${text}`));
  if ($("notes").open) setChildren($("notes").lastChild, [...keys].map(noteFor));
}
