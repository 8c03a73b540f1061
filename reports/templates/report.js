// The table of results with its filters, and the navigation between views.
// The URL's fragment holds the filters, the open case, and the folds that were toggled, so every view has an address.

const data = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const dialog = document.getElementById("case");
const folds = [...document.querySelectorAll("details")];
const openAtFirst = new Set(folds.filter((fold) => fold.open));
const FACETS = ["op", "target", "dtype", "check", "outcome"];
const FILTERS = ["search", ...FACETS, "group"];
const PAGE_SIZE = 100;
const SORT_ORDER = ["regression", "failed", "flaky", "missing", "inconclusive", "known", "unsupported", "passed", "not-run"];
const SEARCHED = ["case", "op", "target", "check", "dtype", "axes", "symptom", "reason", "rule", "diagnosis", "op_pairs", "reduced",
  "replay", "reproduction"];

let past; // the decoded history, from loadPast
let selected = []; // the results that match the filters
let shownCount = 0; // how many of them the table may show so far
let appliedFilters = null; // the filters that the table reflects, as a query string
let isTyping = false; // whether the present entry of the browser's history came from typing in the search box

data.results.forEach((result, row) => {
  result.row = row;
  result.changes = (result.changes ?? []).map(([group, detail]) => {
    const [status, title, cause, isNew] = data.groups[group];
    return { group, status, title, cause, isNew, detail };
  });
  result.isNew = result.changes.some((change) => change.isNew);
  result.states = [result.outcome, ...result.changes.map((change) => change.status)];
  if (result.fails) result.states.push("failed"); // it may be shown as flaky, or count as known
  if (result.isNew) result.states.push("new");
  if (result.steps) result.states.push("step");
  const changes = result.changes.map(({ title, detail, cause }) => `${title}: ${detail}; ${cause}`);
  const described = [describeMeasurements(result), describeEvidence(result, data.kinds)];
  result.searchText = [...SEARCHED.map((name) => result[name]), ...result.states, ...changes, ...described].join(" ").toLowerCase();
  result.rank = SORT_ORDER.findIndex((state) => result.states.includes(state));
});
const sorted = [...data.results].sort((a, b) => b.isNew - a.isNew || a.rank - b.rank);

const facetValues = (result, facet) => (facet === "outcome" ? result.states : [result[facet]]);
const stateFromUrl = () => new URLSearchParams(location.hash.slice(1));
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

/** Return the present address with one parameter set, or removed if `value` is null. */
function addressWith(name, value) {
  const state = stateFromUrl();
  if (value === null) state.delete(name);
  else state.set(name, value);
  return `#${state}`;
}

/** Append the next page of selected results to the table. */
function showMore() {
  const page = selected.slice(shownCount, shownCount + PAGE_SIZE);
  shownCount += PAGE_SIZE;
  const rows = page.map((result) => {
    const statuses = new Set([result.outcome, result.isNew && "new", ...result.changes.map((change) => change.status)]);
    return element("tr", {},
      element("td", {}, element("a", { href: addressWith("case", result.case) }, result.case)),
      element("td", {}, `${result.check} `, element("span", { className: "quiet" }, result.target)),
      element("td", {}, ...[...statuses].filter(Boolean).flatMap((status) => [tag(status), " "])),
      element("td", {}, describeMeasurements(result) || shortened(result.reason?.split("\n")[0] ?? "", 120)));
  });
  document.querySelector("#results tbody").append(...rows);
  document.getElementById("more").hidden = shownCount >= selected.length;
}

/**
 * Plot one value for each run, over the selected results of `check` that passed.
 *
 * `summarize` gets each result's value in that run, paired with its value now. So a run that selected other cases
 * is compared only on those that it shares with this one.
 */
function plotTrend(parent, check, title, summarize) {
  const now = (row) => past.value(row, data.runs.length - 1);
  const results = selected.filter((each) => each.check === check && each.outcome === "passed" && now(each.row) !== null);
  if (!results.length) return;
  const latest = results.map(({ row }) => now(row));
  const summaries = data.runs.map((_, run) => {
    const shared = results.filter(({ row }) => past.value(row, run) !== null && past.outcome(row, run) === "passed");
    return shared.length ? summarize(shared.map(({ row }) => [past.value(row, run), now(row)]), latest) : null;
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
  plotTrend(plots, "accuracy", "accuracy: mean share of the budget",
    (pairs, latest) => Math.max(0, mean(latest) + mean(pairs.map(([then, now]) => then - now))));
  plotTrend(plots, "latency", "latency relative to this run: geometric mean",
    (pairs) => Math.exp(mean(pairs.map(([then, now]) => Math.log(then / now)))));
  section.hidden = !plots.children.length;
}

/** Update the form, the table and the trends to match the filters. With any filter, the results replace the overview. */
function applyFilters(filters) {
  appliedFilters = String(filters);
  for (const name of ["search", ...FACETS]) form.elements[name].value = filters.get(name) ?? "";
  const words = (filters.get("search") ?? "").toLowerCase().split(/\s+/);
  const activeFacets = FACETS.filter((name) => filters.has(name));
  const group = filters.get("group");
  selected = sorted.filter((result) => words.every((word) => result.searchText.includes(word))
    && activeFacets.every((facet) => facetValues(result, facet).includes(filters.get(facet)))
    && (group === null || result.changes.some((change) => String(change.group) === group)));
  const [, title, cause] = data.groups.find((_, number) => String(number) === group) ?? [];
  const ofGroup = title ? `: ${title}, ${cause}` : "";
  document.getElementById("count").textContent = `${selected.length} of ${sorted.length} results${ofGroup}.`;
  document.body.classList.toggle("filtered", appliedFilters !== "");
  document.getElementById("clear").hidden = appliedFilters === "";
  document.querySelector("#results tbody").replaceChildren();
  shownCount = 0;
  showMore();
  showTrends();
}

/** Update the page to match the URL. Return whether the filters changed. */
function render() {
  const state = stateFromUrl();
  const filters = new URLSearchParams(FILTERS.filter((name) => state.get(name)).map((name) => [name, state.get(name)]));
  const filtersChanged = appliedFilters !== String(filters);
  if (filtersChanged) applyFilters(filters);
  const toggled = (state.get("folds") ?? "").split(".");
  for (const fold of folds) fold.open = openAtFirst.has(fold) !== toggled.includes(fold.id);
  if (state.has("case")) showCase(dialog, state.get("case"), sorted, data, past, (id) => addressWith("case", id));
  else if (dialog.open) dialog.close();
  return filtersChanged;
}

/** Go to an address, as a new entry of the browser's history unless `replace` is set. */
function navigate(address, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  isTyping = false;
  return render();
}

/** Follow a link within the page. A case opens over the present view, and a list of results starts at the top. */
function followLink(event) {
  const address = event.target.closest("a")?.getAttribute("href");
  if (!address?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const caseId = new URLSearchParams(address.slice(1)).get("case");
  if (caseId !== null) {
    navigate(addressWith("case", caseId));
  } else if (navigate(address)) {
    (appliedFilters ? document.querySelector("#results h2") : form.elements.search).focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

function changeFilter({ target }) {
  const isSearch = target.name === "search";
  navigate(addressWith(target.name, target.value || null), isSearch && isTyping);
  isTyping = isSearch;
}

function recordFolds() {
  const toggled = folds.filter((fold) => fold.open !== openAtFirst.has(fold)).map((fold) => fold.id).join(".");
  if (toggled !== (stateFromUrl().get("folds") ?? "")) history.replaceState(null, "", addressWith("folds", toggled || null));
}

for (const facet of FACETS) {
  const values = [...new Set(data.results.flatMap((result) => facetValues(result, facet)))].filter(Boolean).sort();
  const anyOption = element("option", { value: "" }, `any ${facet}`);
  const options = values.map((value) => element("option", { value }, value));
  form.append(element("select", { name: facet, ariaLabel: facet }, anyOption, ...options));
}

loadPast(data).then((loaded) => {
  past = loaded;
  document.getElementById("layers").append(...data.results.flatMap(describeLayers));
  render();
  form.oninput = changeFilter;
  form.onsubmit = (event) => event.preventDefault();
  document.addEventListener("click", followLink);
  document.getElementById("more").onclick = showMore;
  for (const fold of folds) fold.ontoggle = recordFolds;
  dialog.onclose = () => {
    if (!dialog.open && stateFromUrl().has("case")) navigate(addressWith("case", null));
  };
  onpopstate = () => {
    isTyping = false;
    render();
  };
  document.body.dataset.ready = "true";
});
