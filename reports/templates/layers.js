// The error at each op of a model, and the error and time of each layer of its engine, as plots and as tables that sort and search.

const LAYERS_SHOWN = 25;
const seen = (error) => (error === null ? "not seen" : percent(error));

/** A column with `show` holds a measurement, and sorts from the largest. */
const OP_COLUMNS = {
  depth: { title: "#" }, op: { title: "op" }, layer: { title: "layer" }, precision: { title: "precision" },
  error: { title: "error so far", show: seen }, added: { title: "error added", show: seen },
};
const ENGINE_COLUMNS = {
  depth: { title: "#" }, op: { title: "ops" }, precision: { title: "precision" },
  microseconds: { title: "µs", show: (time) => time.toFixed(1) }, share: { title: "share", show: percent },
  error: OP_COLUMNS.error, added: OP_COLUMNS.added, layer: { title: "TensorRT's name" },
};
const ERROR_PLOT = ["relative L2 error (%)", ({ error }) => (error === null ? null : 100 * error)];
const TIME_PLOT = ["time (µs)", ({ microseconds }) => microseconds];

/** Return a section for each kind of row that the result has. */
function describeLayers(result) {
  const sections = [];
  const add = (title, columns, rows, sortedBy, plots) => {
    const numbered = rows.map((row, index) => ({ ...row, depth: index + 1 }));
    const section = element("section", { className: "layers" }, element("h2", {}, `${title} of ${result.case}`));
    if (!sections.length) section.append(element("p", { className: "quiet" }, `On ${result.target}: ${result.reason}.`));
    const points = numbered.map(({ op, layer, depth }) => ({ id: op || layer, label: String(depth), versions: [] }));
    for (const [label, plotted] of plots) {
      const values = numbered.map(plotted);
      if (values.some((value) => value !== null)) plot(section, label, points, values);
    }
    section.append(...sortableTable(columns, numbered, sortedBy));
    sections.push(section);
  };
  if (result.engine_layers) {
    const total = result.engine_layers.reduce((sum, { microseconds }) => sum + microseconds, 0) || 1;
    const rows = result.engine_layers.map(({ name, ops, precision, ...figures }) =>
      ({ ...figures, op: ops.join(" + "), layer: name, precision: precision ?? "", share: figures.microseconds / total }));
    add("The engine's layers", ENGINE_COLUMNS, rows, "microseconds", [ERROR_PLOT, TIME_PLOT]);
    const folded = result.folded_ops ?? [];
    if (folded.length) {
      sections.at(-1).append(element("details", {},
        element("summary", {}, `Folded away, and so in no layer: ${folded.length} of the ops`), folded.join(", ")));
    }
  }
  if (result.layers) add("Error at each op", OP_COLUMNS, result.layers, "added", [ERROR_PLOT]);
  return sections;
}

/** Return the search box, the table and the line that counts its rows. */
function sortableTable(columns, rows, sortedBy) {
  const search = element("input", { type: "search", placeholder: "Search ops and layers", ariaLabel: "Search ops and layers" });
  const [body, count] = [element("tbody"), element("p", { className: "quiet", role: "status" })];
  let [column, sign] = [sortedBy, -1];
  const headings = Object.entries(columns).map(([name, { title, show }]) => {
    const sort = () => {
      [column, sign] = [name, column === name ? -sign : show ? -1 : 1];
      fill();
    };
    return element("th", {}, element("button", { name, onclick: sort }, title));
  });

  function fill() {
    const words = search.value.toLowerCase().split(/\s+/);
    const key = (row) => row[column] ?? -1;
    const found = rows
      .filter(({ op, layer, precision }) => words.every((word) => `${op} ${layer} ${precision}`.toLowerCase().includes(word)))
      .sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b))));
    body.replaceChildren(...found.slice(0, LAYERS_SHOWN).map((row) =>
      element("tr", {}, ...Object.entries(columns).map(([name, { show = String }]) => element("td", {}, show(row[name]))))));
    count.textContent = found.length > LAYERS_SHOWN ? `The first ${LAYERS_SHOWN} of ${found.length} rows.` : "";
    for (const heading of headings) {
      heading.ariaSort = heading.firstChild.name === column ? (sign > 0 ? "ascending" : "descending") : null;
    }
  }
  search.oninput = fill;
  fill();
  return [search, element("div", { className: "scroll" }, element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body)), count];
}
