"use strict";
// Decodes the history of results that is embedded in the page, and plots it.

const COMPACT = { notation: "compact", maximumSignificantDigits: 5 };

/** Create a DOM element. String children become text, never markup, and falsy children are skipped. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child));
  return node;
}

/** Format a number with three significant digits, or as an integer with separators from 1,000 up. */
function formatNumber(value) {
  return value >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

/** Format a value from the history, which holds only its first three digits or so. */
function formatRounded(value) {
  const text = value.toLocaleString("en", { maximumSignificantDigits: 3 });
  return value >= 1000 ? `about ${text}` : text;
}

/**
 * Decode the history that page.py writes, and return functions that look up a result's outcome and value in a run.
 *
 * The data is three planes of bytes, each with a row for every result and a column for every run. The first holds the
 * outcomes. The other two hold the high and low bytes of a code for the logarithm of each value.
 */
async function loadPast(data) {
  const text = atob(data.past);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const planeSize = bytes.length / 3;
  const runCount = data.runs.length;
  const [step, zero] = data.log;
  const decoded = Float64Array.from({ length: 65536 }, (_, code) => (code > 1 ? Math.exp((code - zero) * step) : 0));
  return {
    outcome(row, run) {
      if (row * runCount >= planeSize) return "absent";
      return data.outcomes[bytes[row * runCount + run] - 1] || "absent";
    },
    value(row, run) {
      const index = row * runCount + run;
      if (index >= planeSize) return null;
      const code = bytes[planeSize + index] * 256 + bytes[2 * planeSize + index];
      return code ? decoded[code] : null;
    },
  };
}

/**
 * Append a plot with one value for each run to `parent`.
 *
 * `steps` holds the indices of the runs at which a step change was detected. `remark(index)` returns extra text for
 * the caption of a run.
 */
function plot(parent, title, runs, values, steps = [], remark = () => "") {
  const caption = element("p", { className: "quiet", ariaLive: "polite" });
  const box = element("div", { className: "plot" }, element("b", {}, title),
    element("span", { className: "quiet" }, ", rounded to three digits"));
  parent.append(box);
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--rule"), width: 1 }, ticks: { show: false } };

  function updateCaption(index) {
    const value = values[index] === null ? "no value" : formatRounded(values[index]);
    const parts = [remark(index), steps.includes(index) && "a step", ...runs[index].versions];
    caption.textContent = [`${runs[index].id}: ${value}`, ...parts.filter(Boolean)].join("; ");
  }

  /** Draw a vertical line between the run at `index` and the run before it. */
  function drawLine({ ctx, bbox, valToPos }, index, colourName, dashes) {
    const x = valToPos(index - 0.5, "x", true);
    if (x < bbox.left || x > bbox.left + bbox.width) return;
    ctx.save();
    ctx.strokeStyle = colour(colourName)();
    ctx.lineWidth = devicePixelRatio * (dashes.length ? 1 : 2);
    ctx.setLineDash(dashes);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    ctx.restore();
  }

  // Most nights have a new commit, so a commit alone is marked only if few runs have any version change.
  const changed = runs.flatMap((run, index) => (run.versions.length ? [index] : []));
  const notable = changed.filter((index) => changed.length < 30 || runs[index].versions.some((text) => !text.startsWith("commit")));
  const marks = [...new Set([...steps, ...notable])].sort((a, b) => a - b);

  /** Mark step changes with solid lines, and version changes with dashed ones. Each gets its number in the list of marks. */
  function drawMarks(chart) {
    for (const index of steps) drawLine(chart, index, "--bad", []);
    for (const index of notable) drawLine(chart, index, "--text", [5, 4]);
    const { ctx, bbox, valToPos } = chart;
    ctx.save();
    Object.assign(ctx, { fillStyle: colour("--text")(), font: `${11 * devicePixelRatio}px system-ui`, textAlign: "center", textBaseline: "bottom" });
    marks.forEach((index, number) => ctx.fillText(number + 1, valToPos(index - 0.5, "x", true), bbox.top - 1));
    ctx.restore();
  }

  const options = {
    width: 300,
    height: 190,
    legend: { show: false },
    scales: { x: { time: false } },
    series: [{}, { stroke: colour("--link"), width: 1.5, spanGaps: true }],
    axes: [
      { ...axis, space: 70, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000],
        values: (_, ticks) => ticks.map((tick) => runs[tick]?.label ?? "") },
      { ...axis, size: 66, values: (_, ticks) => ticks.map((tick) => tick.toLocaleString("en", COMPACT)) },
    ],
    hooks: { draw: [drawMarks], setCursor: [({ cursor }) => updateCaption(cursor.idx ?? runs.length - 1)] },
  };
  const chart = new uPlot(options, [runs.map((_, index) => index), values], box);
  const markButtons = marks.map((index, number) => {
    const show = () => chart.setCursor({ left: chart.valToPos(index, "x"), top: 0 });
    const what = steps.includes(index) ? "step" : "new version";
    return element("button", { onfocus: show, onclick: show }, `${number + 1}: ${what} in ${runs[index].id}`);
  });
  box.append(caption, element("div", { className: "marks" }, ...markButtons));
  updateCaption(runs.length - 1);
  const observer = new ResizeObserver(() => {
    if (box.isConnected) {
      chart.setSize({ width: box.clientWidth || 300, height: 190 });
    } else {
      observer.disconnect();
      chart.destroy();
    }
  });
  observer.observe(box);
}
