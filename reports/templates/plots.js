"use strict";
// The history of results, and plots of it.

/** An element. Strings become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

const number = (value) => (value >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3)));

/** Unpacks the three planes that page.py writes: outcomes, then the high and low bytes of each logarithm. */
async function loadPast(data) {
  const text = atob(data.past);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const plane = bytes.length / 3, width = data.runs.length, [step, zero] = data.log;
  const decoded = Float64Array.from({ length: 65536 }, (_, code) => (code > 1 ? Math.exp((code - zero) * step) : 0));
  return {
    outcome: (row, run) => (row * width < plane && data.outcomes[bytes[row * width + run] - 1]) || "absent",
    value(row, run) {
      const at = row * width + run, code = at < plane && bytes[plane + at] * 256 + bytes[2 * plane + at];
      return code ? decoded[code] : null;
    },
  };
}

/** Draws one value for each run into `parent`. `steps` are indices of runs, and `remark(run)` adds to the caption. */
function plot(parent, title, runs, values, steps = [], remark = () => "") {
  const caption = element("p", { className: "quiet" });
  const box = element("div", { className: "plot" }, element("b", {}, title));
  parent.append(box);
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--rule"), width: 1 }, ticks: { show: false } };

  function describe(index) {
    const value = values[index] === null ? "no value" : number(values[index]);
    const parts = [remark(index), steps.includes(index) && "a step", ...runs[index].versions];
    caption.textContent = [`${runs[index].id}: ${value}`, ...parts.filter(Boolean)].join("; ");
  }

  function mark({ ctx, bbox, valToPos }, index, name, dashes) {
    const x = valToPos(index - 0.5, "x", true);
    if (x < bbox.left || x > bbox.left + bbox.width) return;
    ctx.save();
    Object.assign(ctx, { strokeStyle: colour(name)(), lineWidth: devicePixelRatio * (dashes.length ? 1 : 2) });
    ctx.setLineDash(dashes);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    ctx.restore();
  }

  function drawMarks(chart) {
    // A new commit is the rule on most nights, so it is marked only where that is rare.
    const changed = runs.flatMap((run, index) => (run.versions.length ? [index] : []));
    const notable = (index) => changed.length < 30 || runs[index].versions.some((text) => !text.startsWith("commit"));
    for (const index of steps) mark(chart, index, "--bad", []);
    for (const index of changed.filter(notable)) mark(chart, index, "--text", [5, 4]);
  }

  const options = {
    width: 300,
    height: 190,
    legend: { show: false },
    scales: { x: { time: false } },
    series: [{}, { stroke: colour("--link"), width: 1.5, spanGaps: true }],
    axes: [
      { ...axis, space: 70, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000],
        values: (_, ticks) => ticks.map((tick) => runs[tick]?.started.slice(5, 10) ?? "") },
      { ...axis, size: 66, values: (_, ticks) => ticks.map((tick) => +tick.toPrecision(6)) },
    ],
    hooks: { draw: [drawMarks], setCursor: [({ cursor }) => describe(cursor.idx ?? runs.length - 1)] },
  };
  const chart = new uPlot(options, [runs.map((_, index) => index), values], box);
  box.append(caption);
  describe(runs.length - 1);
  const observer = new ResizeObserver(() => {
    if (box.isConnected) return chart.setSize({ width: box.clientWidth || 300, height: 190 });
    observer.disconnect();
    chart.destroy();
  });
  observer.observe(box);
}
