// The error along the depth of a model, as a plot and as a table that sorts and searches.

const LAYER_COLUMNS = { depth: "#", op: "op", layer: "layer", precision: "precision", error: "error so far", added: "error added" };
const LAYERS_SHOWN = 25;

function describeLayers(result) {
  const layers = result.layers.map((layer, index) => ({ ...layer, depth: index + 1 }));
  const search = element("input", { type: "search", placeholder: "Search ops and layers", ariaLabel: "Search ops and layers" });
  const [body, count] = [element("tbody"), element("p", { className: "quiet", role: "status" })];
  let [column, sign] = ["added", -1];

  const cell = (layer, name) => {
    if (name !== "error" && name !== "added") return String(layer[name]);
    return layer[name] === null ? "not seen" : percent(layer[name]);
  };
  const headings = Object.entries(LAYER_COLUMNS).map(([name, title]) => {
    const sort = () => {
      [column, sign] = [name, column === name ? -sign : name === "error" || name === "added" ? -1 : 1];
      fill();
    };
    return element("th", {}, element("button", { name, onclick: sort }, title));
  });

  function fill() {
    const words = search.value.toLowerCase().split(/\s+/);
    const key = (layer) => layer[column] ?? -1;
    const found = layers
      .filter(({ op, layer, precision }) => words.every((word) => `${op} ${layer} ${precision}`.toLowerCase().includes(word)))
      .sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b))));
    body.replaceChildren(...found.slice(0, LAYERS_SHOWN).map((layer) =>
      element("tr", {}, ...Object.keys(LAYER_COLUMNS).map((name) => element("td", {}, cell(layer, name))))));
    count.textContent = `The first ${Math.min(found.length, LAYERS_SHOWN)} of ${found.length} ops.`;
    for (const heading of headings) {
      heading.ariaSort = heading.firstChild.name === column ? (sign > 0 ? "ascending" : "descending") : null;
    }
  }
  search.oninput = fill;
  fill();

  const section = element("section", { className: "layers" },
    element("h2", {}, `Error at each op of ${result.case}`), element("p", { className: "quiet" }, `On ${result.target}: ${result.reason}.`));
  const points = layers.map(({ op, depth }) => ({ id: op, label: String(depth), versions: [] }));
  plot(section, "relative L2 error (%)", points, layers.map(({ error }) => (error === null ? null : 100 * error)));
  section.append(search, element("div", { className: "scroll" }, element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body)), count);
  return section;
}
