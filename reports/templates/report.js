// The table of results with its filters, and the dialog that shows one case.
// The URL's fragment holds the state, so that every view can be linked to.

const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const dialog = document.getElementById("case");
const FACETS = ["op", "target", "dtype", "check", "outcome"];
const PAGE_SIZE = 100;
const SORT_ORDER = ["failed", "regression", "missing", "inconclusive", "known", "unsupported", "passed", "not-run"];
const PLOT_TITLES = { latency: "latency (µs)", build: "plan size (bytes)" };

let past; // the decoded history, from loadPast
let selected = []; // the results that match the filters
let shownCount = 0; // how many of them the table may show so far
let appliedFilters = null; // the filters that the table reflects, as a query string

data.results.forEach((result, row) => {
  const changes = result.changes ?? [];
  result.row = row;
  result.states = [result.outcome, ...changes.map(([status]) => status)];
  if (result.steps) result.states.push("step");
  const searchable = [result.case, result.symptom, result.reason, result.old_plan, ...changes.map(([, what]) => what)];
  result.searchText = searchable.join(" ").toLowerCase();
  result.rank = SORT_ORDER.findIndex((state) => result.states.includes(state));
});
const sorted = [...data.results].sort((a, b) => a.rank - b.rank);

const facetValues = (result, facet) => (facet === "outcome" ? result.states : [result[facet]]);
const tag = (state, text = state) => element("span", { className: `tag ${state}` }, text);
const stateFromUrl = () => new URLSearchParams(location.hash.slice(1));
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const geometricMean = (values) => Math.exp(mean(values.map(Math.log)));

/** Return a result's measurements as one line of text. */
function describeMeasurements(result) {
  const parts = [];
  const samples = result.latency_us?.toSorted((a, b) => a - b);
  if (samples?.length) {
    const median = samples[Math.floor(samples.length / 2)];
    parts.push(`${formatNumber(median)} µs`);
  }
  if (result.budget_used !== undefined) {
    parts.push(`${formatNumber(result.budget_used)} of budget${result.sampled ? " (sampled)" : ""}`);
  }
  if (result.expectation) parts.push(`expectation: ${result.expectation}`);
  if (result.visible_error) parts.push(`sees an error of ${formatNumber(100 * result.visible_error)}%`);
  if (result.plan_bytes !== undefined) parts.push(`plan ${formatNumber(result.plan_bytes)} B`);
  if (result.old_plan) parts.push(result.old_plan);
  if (result.execution) parts.push(result.execution);
  return parts.join(", ");
}

/** Append the next page of selected results to the table. */
function showMore() {
  const link = stateFromUrl();
  const page = selected.slice(shownCount, shownCount + PAGE_SIZE);
  shownCount += PAGE_SIZE;
  const rows = page.map((result) => {
    link.set("case", result.case);
    const changes = (result.changes ?? []).map(([status]) => tag(status));
    return element("tr", {},
      element("td", {}, element("a", { href: `#${link}` }, result.case)),
      element("td", {}, `${result.check} `, element("span", { className: "quiet" }, result.target)),
      element("td", {}, tag(result.outcome), " ", ...changes),
      element("td", {}, describeMeasurements(result) || result.reason?.split("\n")[0].slice(0, 120)));
  });
  document.querySelector("#results tbody").append(...rows);
  document.getElementById("more").hidden = shownCount >= selected.length;
}

/**
 * Plot one summary value for each run, over the selected results of `check` that passed.
 *
 * Each value is divided by `scale(row)`, and `summarize` reduces the values of one run to a single number.
 */
function plotTrend(parent, check, title, scale, summarize) {
  const results = selected.filter(
    (result) => result.check === check && result.outcome === "passed" && scale(result.row));
  if (!results.length) return;
  const summaries = data.runs.map((_, run) => {
    const values = [];
    for (const { row } of results) {
      const value = past.value(row, run);
      if (value !== null && past.outcome(row, run) === "passed") values.push(value / scale(row));
    }
    return values.length ? summarize(values) : null;
  });
  // A step change is marked only if at least 5% of the results have it.
  const steps = results.flatMap((result) => result.steps ?? []);
  const isCommon = (run) => steps.filter((step) => step === run).length >= results.length / 20;
  plot(parent, title, data.runs, summaries, [...new Set(steps)].filter(isCommon));
}

/** Redraw the accuracy and latency trends of the selected results. */
function showTrends() {
  const section = document.getElementById("trends");
  const plots = section.querySelector(".plots");
  plots.replaceChildren();
  section.hidden = data.runs.length < 2;
  if (section.hidden) return;
  const latestValue = (row) => past.value(row, data.runs.length - 1);
  plotTrend(plots, "accuracy", "accuracy: mean share of the budget", () => 1, mean);
  plotTrend(plots, "latency", "latency relative to this run: geometric mean", latestValue, geometricMean);
}

/**
 * Return a heat map of where an output's error lies.
 *
 * Each axis gets a strip, whose cells show the largest share of the error budget in a range of indices. If there is a
 * `plane`, it shows which cells of two axes are over budget.
 */
function errorHeatMap({ shape, axes, plane, plane_axes: planeAxes }) {
  const worst = Math.max(2, ...axes.flat());
  const strips = axes.map((shares, axis) => {
    const cells = shares.map((share, index) => {
      const start = index * Math.floor(shape[axis] / shares.length) + Math.min(index, shape[axis] % shares.length);
      const title = `from index ${start}: ${share} of the budget`;
      const cell = element("i", { className: share > 1 ? "off" : "", title });
      if (share > 1) cell.style.opacity = 0.45 + (0.55 * Math.log(share)) / Math.log(worst);
      return cell;
    });
    return element("div", { className: "axis" }, element("span", {}, `axis ${axis} (${shape[axis]})`), ...cells);
  });
  const planeRows = (plane ?? []).map((row, index) => {
    const label = index === 0 ? `axis ${planeAxes[0]} by axis ${planeAxes[1]}` : "";
    const cells = [...row].map((cell) => element("i", { className: cell === "1" ? "off" : "" }));
    return element("div", { className: "axis plane" }, element("span", {}, label), ...cells);
  });
  const caption = element("p", { className: "quiet" }, "Where the error lies. Red is over budget.");
  return element("div", {}, caption, ...strips, element("p", {}, ...planeRows));
}

/** Open the dialog with every result of one case. */
function showCase(id) {
  const results = sorted.filter((result) => result.case === id);
  dialog.replaceChildren(element("button", { onclick: () => dialog.close() }, "Close"), element("h2", {}, id));
  if (!results.length) dialog.append("This run has no such case.");
  if (!dialog.open) dialog.showModal();
  for (const result of results) {
    const section = element("div", {},
      element("h3", {}, `${result.check} on ${result.target} `, tag(result.outcome), " ", result.symptom),
      element("p", {}, describeMeasurements(result)),
      ...(result.changes ?? []).map(([status, what, cause]) => element("p", {}, tag(status), ` ${what}, ${cause}`)),
      result.reason && element("pre", {}, result.reason),
      Array.isArray(result.error_map?.axes) && errorHeatMap(result.error_map),
      result.replay && element("pre", { className: "replay", title: "Replays this check" }, result.replay),
      result.reproduction && element("p", { className: "quiet" }, `Reproduction: ${result.reproduction}`));
    dialog.append(section);
    const values = data.runs.map((_, run) => past.value(result.row, run));
    if (values.filter((value) => value !== null).length > 1) {
      const title = PLOT_TITLES[result.check] ?? "share of the budget";
      plot(section, title, data.runs, values, result.steps, (run) => past.outcome(result.row, run));
    }
  }
}

/** Update the form, the table and the trends to match the filters in `state`. */
function applyFilters(state) {
  appliedFilters = String(state);
  for (const name of ["search", ...FACETS]) form.elements[name].value = state.get(name) ?? "";
  const words = (state.get("search") ?? "").toLowerCase().split(/\s+/);
  const activeFacets = FACETS.filter((name) => state.get(name));
  selected = sorted.filter((result) => words.every((word) => result.searchText.includes(word))
    && activeFacets.every((facet) => facetValues(result, facet).includes(state.get(facet))));
  document.getElementById("count").textContent = `${selected.length} of ${sorted.length} results`;
  document.querySelector("#results tbody").replaceChildren();
  shownCount = 0;
  showMore();
  showTrends();
}

/** Update the page to match the URL. Return whether the filters changed and no case is open. */
function render() {
  const state = stateFromUrl();
  const caseId = state.get("case");
  state.delete("case");
  const filtersChanged = appliedFilters !== String(state);
  if (filtersChanged) applyFilters(state);
  if (caseId !== null) showCase(caseId);
  else if (dialog.open) dialog.close();
  return filtersChanged && caseId === null;
}

/** Put `state` into the URL without adding to the browser's history, and update the page. */
function navigate(state) {
  history.replaceState(null, "", `#${state}`);
  render();
}

for (const facet of FACETS) {
  const values = [...new Set(data.results.flatMap((result) => facetValues(result, facet)))].filter(Boolean).sort();
  const anyOption = element("option", { value: "" }, `any ${facet}`);
  const options = values.map((value) => element("option", { value }, value));
  form.append(element("select", { name: facet, ariaLabel: facet }, anyOption, ...options));
}

loadPast(data).then((loaded) => {
  past = loaded;
  form.oninput = () => navigate(new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
  form.onsubmit = (event) => event.preventDefault();
  document.getElementById("more").onclick = showMore;
  dialog.onclose = () => navigate(appliedFilters);
  onhashchange = () => {
    if (render()) document.getElementById("results").scrollIntoView();
  };
  render();
  document.body.dataset.ready = "true";
});
