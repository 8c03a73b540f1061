// The table of results with its filters, and the view of one case. The address holds the state, so each view has a link.

const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters"), dialog = document.getElementById("case");
const FACETS = ["op", "target", "dtype", "check", "outcome"], PAGE = 100;
const ORDER = ["failed", "regression", "missing", "known", "unsupported", "passed", "not-run"];
const UNITS = { latency: "latency (µs)", build: "plan size (bytes)" };
let past, selected = [], shown = 0, listed = null;

data.results.forEach((result, row) => {
  const changes = result.changes ?? [];
  result.row = row;
  result.states = [result.outcome, ...changes.map(([status]) => status), ...(result.steps ? ["step"] : [])];
  result.text = [result.case, result.symptom, result.reason, result.old_plan, ...changes.map(([, what]) => what)]
    .join(" ").toLowerCase();
  result.rank = ORDER.findIndex((state) => result.states.includes(state));
});
const sorted = [...data.results].sort((a, b) => a.rank - b.rank);
const valuesOf = (result, facet) => (facet === "outcome" ? result.states : [result[facet]]);
const tag = (state, text = state) => element("span", { className: `tag ${state}` }, text);
const address = () => new URLSearchParams(location.hash.slice(1));

function measured(result) {
  const samples = result.latency_us?.toSorted((a, b) => a - b);
  return [
    samples?.length && `${number(samples[samples.length >> 1])} µs`,
    result.budget_used !== undefined && `${number(result.budget_used)} of budget${result.sampled ? " (sampled)" : ""}`,
    result.plan_bytes !== undefined && `plan ${number(result.plan_bytes)} B`,
    result.old_plan,
    result.execution,
  ].filter(Boolean).join(", ");
}

function showMore() {
  const link = address();
  document.querySelector("#results tbody").append(...selected.slice(shown, (shown += PAGE)).map((result) => {
    link.set("case", result.case);
    const changes = (result.changes ?? []).map(([status]) => tag(status));
    return element("tr", {},
      element("td", {}, element("a", { href: `#${link}` }, result.case)),
      element("td", {}, `${result.check} `, element("span", { className: "quiet" }, result.target)),
      element("td", {}, tag(result.outcome), " ", ...changes),
      element("td", {}, measured(result) || result.reason?.split("\n")[0].slice(0, 120)));
  }));
  document.getElementById("more").hidden = shown >= selected.length;
}

function showTrends() {
  const section = document.getElementById("trends"), plots = section.querySelector(".plots");
  plots.replaceChildren();
  section.hidden = data.runs.length < 2;
  if (section.hidden) return;
  const mean = (list) => list.reduce((sum, each) => sum + each) / list.length;
  const latest = data.runs.length - 1;
  for (const [check, title, scale, summarize] of [
    ["accuracy", "accuracy: mean share of the budget", () => 1, mean],
    ["latency", "latency relative to this run: geometric mean", (row) => past.value(row, latest),
      (list) => Math.exp(mean(list.map(Math.log)))],
  ]) {
    const results = selected.filter((result) => result.check === check && result.outcome === "passed" && scale(result.row));
    if (!results.length) continue;
    const values = data.runs.map((_, run) => {
      const list = [];
      for (const { row } of results) {
        const value = past.value(row, run);
        if (value !== null && past.outcome(row, run) === "passed") list.push(value / scale(row));
      }
      return list.length ? summarize(list) : null;
    });
    const steps = results.flatMap((result) => result.steps ?? []);
    const common = [...new Set(steps)].filter((run) => steps.filter((each) => each === run).length >= results.length / 20);
    plot(plots, title, data.runs, values, common);
  }
}

/** For each axis of the output, the worst share of the budget at each stretch of indices. */
function errorPicture({ shape, axes, plane, plane_axes: across }) {
  const worst = Math.max(2, ...axes.flat());
  const strips = axes.map((cells, axis) => element("div", { className: "axis" },
    element("span", {}, `axis ${axis} (${shape[axis]})`),
    ...cells.map((share, index) => {
      const start = index * Math.floor(shape[axis] / cells.length) + Math.min(index, shape[axis] % cells.length);
      const cell = element("i", { className: share > 1 ? "off" : "", title: `from index ${start}: ${share} of the budget` });
      if (share > 1) cell.style.opacity = 0.45 + (0.55 * Math.log(share)) / Math.log(worst);
      return cell;
    })));
  const rows = (plane ?? []).map((row, index) => element("div", { className: "axis plane" },
    element("span", {}, index ? "" : `axis ${across[0]} by axis ${across[1]}`),
    ...[...row].map((cell) => element("i", { className: cell === "1" ? "off" : "" }))));
  const caption = element("p", { className: "quiet" }, "Where the error lies. Red is over budget.");
  return element("div", {}, caption, ...strips, element("p", {}, ...rows));
}

function showCase(id) {
  const results = sorted.filter((result) => result.case === id);
  dialog.replaceChildren(element("button", { onclick: () => dialog.close() }, "Close"), element("h2", {}, id));
  if (!results.length) dialog.append("This run has no such case.");
  if (!dialog.open) dialog.showModal();
  for (const result of results) {
    const part = element("div", {},
      element("h3", {}, `${result.check} on ${result.target} `, tag(result.outcome), " ", result.symptom),
      element("p", {}, measured(result)),
      ...(result.changes ?? []).map(([status, what, cause]) => element("p", {}, tag(status), ` ${what}, ${cause}`)),
      result.reason && element("pre", {}, result.reason),
      Array.isArray(result.error_map?.axes) && errorPicture(result.error_map),
      result.replay && element("pre", { className: "replay", title: "Replays this check" }, result.replay),
      result.reproduction && element("p", { className: "quiet" }, `Reproduction: ${result.reproduction}`));
    dialog.append(part);
    const values = data.runs.map((_, run) => past.value(result.row, run));
    if (values.filter((value) => value !== null).length > 1) {
      const title = UNITS[result.check] ?? "share of the budget";
      plot(part, title, data.runs, values, result.steps, (run) => past.outcome(result.row, run));
    }
  }
}

/** Brings the page in line with the address, and says whether it now shows another list. */
function render() {
  const state = address(), id = state.get("case");
  state.delete("case");
  const refiltered = listed !== String(state);
  if (refiltered) {
    listed = String(state);
    for (const name of ["search", ...FACETS]) form.elements[name].value = state.get(name) ?? "";
    const words = (state.get("search") ?? "").toLowerCase().split(/\s+/), facets = FACETS.filter((name) => state.get(name));
    selected = sorted.filter((result) => words.every((word) => result.text.includes(word))
      && facets.every((facet) => valuesOf(result, facet).includes(state.get(facet))));
    document.getElementById("count").textContent = `${selected.length} of ${sorted.length} results`;
    document.querySelector("#results tbody").replaceChildren();
    shown = 0;
    showMore();
    showTrends();
  }
  if (id !== null) showCase(id);
  else if (dialog.open) dialog.close();
  return refiltered && id === null;
}

function go(state) {
  history.replaceState(null, "", `#${state}`);
  render();
}

for (const facet of FACETS) {
  const values = [...new Set(data.results.flatMap((result) => valuesOf(result, facet)))].filter(Boolean).sort();
  form.append(element("select", { name: facet, ariaLabel: facet },
    element("option", { value: "" }, `any ${facet}`), ...values.map((value) => element("option", { value }, value))));
}

loadPast(data).then((loaded) => {
  past = loaded;
  form.oninput = () => go(new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
  form.onsubmit = (event) => event.preventDefault();
  document.getElementById("more").onclick = showMore;
  dialog.onclose = () => go(listed);
  onhashchange = () => render() && document.getElementById("results").scrollIntoView();
  render();
  document.body.dataset.ready = "true";
});
