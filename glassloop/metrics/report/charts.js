"use strict";
// Draws a chart when it comes into view, links findings to their curves, and searches.

const COLOURS = ["#3b7dd8", "#e8822b", "#2fa366", "#d6484f", "#9469d1", "#1fa3b3", "#c9a21b", "#d665ab", "#8a8f98", "#a2703f"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const charts = new Map(report.charts.map((chart) => [chart.id, chart]));
const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
// Plotly reads a few HTML tags in labels, links among them.
const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const clipped = (text) => (text.length > 48 ? `${text.slice(0, 47)}…` : text);

function traces(chart) {
  const lines = chart.lines.filter((line) => !line.split || line.split === chart.split);
  const several = report.runs.length > 1;
  return report.runs.flatMap((run, r) =>
    lines.flatMap((line, l) => {
      if (!Object.hasOwn(run.curves, line.key)) return [];
      const [axis, packed] = run.curves[line.key];
      const steps = singles(run.axes[axis]), values = singles(packed);
      const known = [...values.keys()].filter((i) => Number.isFinite(values[i]));
      const label = [several && run.name, line.label || (lines.length > 1 && "all")].filter(Boolean);
      const colour = lines.length > 1 ? l : r, overall = chart.split && lines.length > 1 && !line.split;
      return {
        x: known.map((i) => steps[i]),
        y: known.map((i) => values[i]),
        name: literal(label.map(clipped).join(": ")),
        mode: known.length > 40 ? "lines" : "lines+markers",
        marker: { size: 4 },
        line: {
          color: overall && !l ? style("--text") : COLOURS[colour % COLOURS.length],
          dash: DASHES[(lines.length > 1 ? r : 0) % DASHES.length],
          width: overall || lines.length === 1 ? 2 : 1.3,
        },
      };
    }),
  );
}

function marks(chart) {
  const keys = new Set(chart.lines.map((line) => line.key));
  return report.runs.flatMap((run) => run.findings).filter((finding) => keys.has(finding.curve)).map((finding) => ({
    type: "line", x0: finding.step, x1: finding.step, y0: 0, y1: 1, yref: "paper",
    line: { color: style(`--${finding.severity}`), width: 1.5, dash: "dot" },
  }));
}

function prepare(chart) {
  const splits = [...new Set(["", ...chart.lines.map((line) => line.split)])];
  if (!splits.includes(chart.split) || (report.runs.length > 1 && !chart.linked)) chart.split = "";
  if (!chart.split && chart.lines.every((line) => line.split)) chart.split = splits[1];
  chart.plot = element("div", "plot");
  chart.choice = element("select", "", ...splits.map((split) => new Option(split || "nothing", split)));
  chart.choice.onchange = () => draw(Object.assign(chart, { split: chart.choice.value }));
  byId(chart.id).append(chart.plot);
  if (splits.length > 1) byId(chart.id).append(element("label", "muted", "Split by ", chart.choice));
}

function draw(chart) {
  if (!chart.plot) prepare(chart);
  chart.choice.value = chart.split;
  const data = traces(chart), axis = { gridcolor: style("--line"), zerolinecolor: style("--line"), automargin: true };
  const last = Math.max(...report.runs.map((run) => run.step));
  Plotly.react(chart.plot, data, {
    margin: { l: 10, r: 8, t: 10, b: 10 },
    paper_bgcolor: style("--card"),
    plot_bgcolor: style("--card"),
    font: { color: style("--muted"), size: 11, family: "system-ui, sans-serif" },
    xaxis: { ...axis, dtick: last < 8 ? 1 : undefined },
    yaxis: { ...axis, exponentformat: "e", hoverformat: ".4~g" },
    shapes: marks(chart),
    showlegend: data.some((trace) => trace.name),
    legend: { orientation: "h", y: 1.02, yanchor: "bottom", maxheight: 0.3 },
    hovermode: data.length > 12 ? "closest" : "x unified",
    hoverlabel: { bgcolor: style("--card"), font: { color: style("--text") }, namelength: -1 },
  }, { displayModeBar: false, responsive: true });
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && target.open && !charts.get(target.id).plot) draw(charts.get(target.id));
  }
}, { rootMargin: "600px" });
for (const chart of charts.values()) {
  const box = byId(chart.id);
  watcher.observe(box);
  box.ontoggle = () => {
    watcher.unobserve(box);
    watcher.observe(box);
    if (box.open && chart.plot) Plotly.Plots.resize(chart.plot);
  };
}
matchMedia("(prefers-color-scheme: dark)").onchange = () => report.charts.filter((chart) => chart.plot).forEach(draw);

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const chart of charts.values()) {
    chart.text ??= [chart.name, chart.meaning, ...chart.lines.map((line) => line.key)].join(" ").toLowerCase();
    byId(chart.id).hidden = !words.every((word) => chart.text.includes(word));
  }
  for (const part of document.querySelectorAll(".metrics, .rest")) {
    part.hidden = !part.querySelector(".chart:not([hidden])");
    if (part.matches(".rest")) part.open = words.length > 0;
  }
  byId("findings").hidden = words.length > 0;
  byId("no-match").hidden = !words.length || document.querySelector(".metrics:not([hidden])") !== null;
}
byId("search").oninput = () => {
  search();
  scrollTo(0, 0);
};

for (const link of document.querySelectorAll("[data-curve]")) {
  const own = (line) => line.key === link.dataset.curve;
  const chart = report.charts.find((each) => each.lines.some(own));
  if (!chart) continue;
  link.href = `#${chart.id}`;
  link.onclick = () => {
    const box = byId(chart.id);
    document.querySelector(".linked")?.classList.remove("linked");
    box.classList.add("linked");
    box.closest(".rest")?.setAttribute("open", "");
    box.open = true;
    draw(Object.assign(chart, { linked: true, split: chart.lines.find(own).split }));
  };
}
