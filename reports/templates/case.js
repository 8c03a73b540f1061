// The dialog that shows every result of one case.

const PLOT_TITLES = { latency: "latency (µs)", build: "plan size (bytes)" };

const tag = (state, text = state) => element("span", { className: `tag ${state}` }, text);
const percent = (share) => `${formatNumber(100 * share)}%`;
const titled = (title, content) => element("div", {}, element("h4", {}, title), content);
const list = (items) => element("ul", {}, ...items.map((item) => element("li", {}, ...[item].flat())));

/** Return a result's measurements as one line of text. */
function describeMeasurements(result) {
  const parts = [];
  const samples = result.latency_us?.toSorted((a, b) => a - b);
  if (samples?.length) {
    const median = samples[Math.floor(samples.length / 2)];
    parts.push(`${formatNumber(median)} µs`);
  }
  if (result.budget_used !== undefined) {
    const share = result.budget_used;
    const size = share <= 1 ? `${percent(share)} of` : share < 1e9 ? `${formatNumber(share)} times` : "beyond";
    parts.push(`error ${size} what rounding explains${result.sampled ? " (sampled)" : ""}`);
  }
  if (result.plan_bytes !== undefined) parts.push(`plan ${formatNumber(result.plan_bytes)} B`);
  parts.push(result.old_plan, result.execution, result.eight_bit);
  return parts.filter(Boolean).join(", ");
}

/** Return sentences on how the outputs were compared, and on what that could have seen. */
function describeEvidence(result, kinds) {
  const compared = result.expectation?.split(", ").map((kind) => kinds[kind] ?? kind).join(" and ");
  return [
    compared && `Compared ${compared}.`,
    result.visible_error && `An error of ${percent(result.visible_error)} in a whole output would have failed.`,
    result.visible_channel_error >= 1 && "Some channel or column might be twice as large and still pass.",
    result.visible_channel_error < 1 && `So would ${percent(result.visible_channel_error)} in one channel or column.`,
    result.undecided && `${percent(result.undecided)} of an output has several right answers.`,
    result.attempts && `It failed in ${result.failed_attempts} of ${result.attempts} attempts.`,
    result.kept_fp32 && `Kept in fp32: ${result.kept_fp32.join(", ")}.`,
    result.unproved && `Still unproved: ${result.unproved}.`,
  ].filter(Boolean).join(" ");
}

/** The clipboard's own API is missing over plain http. The label stays as it is, so that no button moves under the pointer. */
function copyButton(label, text, status) {
  const button = element("button", {}, label);
  button.onclick = () => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    status.textContent = document.execCommand("copy") ? label.replace("Copy", "Copied the") : "The browser refused to copy";
  };
  return button;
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

/** Return the part of the dialog for one result, without its plot. */
function describeResult(result, data) {
  const changes = result.changes.map(({ status, title, cause, detail }) =>
    element("p", {}, tag(status), ` ${title}: ${detail}; ${cause}`));
  const hasLink = /^https?:\/\//.test(result.rule_url ?? "");
  const status = element("span", { className: "quiet", role: "status" });
  const rule = hasLink ? element("a", { href: result.rule_url }, result.rule) : result.rule;
  return element("div", {},
    element("h3", {}, `${result.check} on ${result.target} `, tag(result.outcome), " ", result.symptom),
    ...changes,
    element("p", {}, describeMeasurements(result)),
    element("p", { className: "quiet" }, describeEvidence(result, data.kinds)),
    rule && element("p", {}, "Known failure: ", rule),
    element("p", {},
      result.replay && copyButton("Copy replay command", result.replay, status),
      result.upstream && copyButton("Copy upstream report", result.upstream.join(result.reason), status), status),
    result.replay && element("pre", { className: "replay", title: "Replays this check" }, result.replay),
    result.diagnosis && titled(`In ${result.dtype}`, list(result.diagnosis)),
    result.reduced && titled("The smallest program that fails", element("pre", {}, result.reduced.join("\n"))),
    result.reason && titled("Message", element("pre", {}, result.reason)),
    Array.isArray(result.error_map?.axes) && errorHeatMap(result.error_map),
    result.reproduction && element("p", { className: "quiet" }, `Reproduction: ${result.reproduction}`));
}

/** Return links to the other cases of the same model, which are its parts or its other dtypes. */
function otherCases(result, results, addressOf) {
  const whole = (each) => each.model?.replace(/\.part\d+$/, "");
  const worst = new Map(); // the results are sorted with the worst first
  for (const other of results.filter((each) => whole(each) === whole(result) && each.case !== result.case)) {
    if (!worst.has(other.case)) worst.set(other.case, other.outcome);
  }
  const items = [...worst].map(([id, outcome]) => [element("a", { href: addressOf(id) }, id), " ", tag(outcome)]);
  return items.length ? titled("Other parts and dtypes of this model", list(items)) : "";
}

/** Fill the dialog with every result of one case, and open it. */
function showCase(dialog, id, sorted, data, past, addressOf) {
  const results = sorted.filter((result) => result.case === id);
  const close = element("button", { onclick: () => dialog.close() }, "Close");
  dialog.replaceChildren(close, element("h2", { id: "case-id" }, id));
  if (!results.length) dialog.append("This run has no such case.");
  if (!dialog.open) dialog.showModal();
  close.focus();
  for (const result of results) {
    const section = describeResult(result, data);
    dialog.append(section);
    const values = data.runs.map((_, run) => past.value(result.row, run));
    if (values.filter((value) => value !== null).length > 1) {
      const title = PLOT_TITLES[result.check] ?? "share of the budget";
      plot(section, title, data.runs, values, result.steps, (run) => past.outcome(result.row, run));
    }
  }
  if (results[0]?.model) dialog.append(otherCases(results[0], sorted, addressOf));
}
