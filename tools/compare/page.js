// Draws what plots.py collected. A `name` may only become text, and only a `label` goes to plotly.
"use strict";

const element = (id) => document.getElementById(id);
const runs = JSON.parse(element("data").textContent);

// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const GRID = {gridcolor: "#e4e7eb", zerolinecolor: "#7b8794", automargin: true};
// An axis from 0 to 1 over the first, for marks that have no value.
const TOP = {overlaying: "y", range: [0, 1], fixedrange: true, visible: false};
// Powers of ten. Smaller shares take the colour of the smallest, and zero lies below that.
const SMALLEST_SHARE = -7;
const ZERO_SHARE = -8;

function draw(id, traces, layout) {
  const shared = {
    font: {family: "system-ui, sans-serif", size: 12, color: "#1f2933"},
    margin: {t: 30, r: 20, b: 45, l: 70},
    hovermode: "closest",
  };
  // By default plotly has a button that uploads the chart.
  const config = {responsive: true, displaylogo: false, showSendToCloud: false};
  Plotly.react(id, traces, {...shared, ...layout}, config);
}

// Fills a menu from [text, value] pairs, keeping the choice if its text is still there.
function offer(menu, choices, fallback = 0) {
  const kept = choices.findIndex(([text]) => text === menu.selectedOptions[0]?.textContent);
  menu.replaceChildren(...choices.map(([text, value]) => new Option(text, value)));
  menu.selectedIndex = kept < 0 ? fallback : kept;
}

function crosses(steps, yaxis, colour, what) {
  return {
    x: steps, y: steps.map(() => 0.97), yaxis, mode: "markers",
    marker: {symbol: "x", size: 8, color: colour},
    hovertemplate: `step %{x:d}: ${what} not finite<extra></extra>`,
  };
}

// A line alone would not show a value that has no neighbour.
function line(x, y) {
  const alone = y.map((value, i) => value != null && y[i - 1] == null && y[i + 1] == null);
  if (!alone.includes(true)) return {x, y, mode: "lines"};
  return {x, y, mode: "lines+markers", marker: {size: alone.map((is) => (is ? 6 : 0))}};
}

function drawCurves() {
  const oneGroup = runs.every((run) => run.group === 0);
  const seen = new Map();
  const traces = runs.flatMap((run, index) => {
    const member = seen.get(run.group) ?? 0;
    seen.set(run.group, member + 1);
    const hue = oneGroup ? member : run.group;
    const dash = (oneGroup ? 0 : member) + Math.floor(hue / COLOURS.length);
    const color = COLOURS[hue % COLOURS.length];
    const named = {name: run.label, legendgroup: `run ${index}`, showlegend: false};
    const curve = ({steps, values}, format) => ({
      ...line(steps, values), ...named,
      line: {color, width: 1.4, dash: DASHES[dash % DASHES.length]},
      hovertemplate: `%{fullData.name}<br>step %{x:d}: %{y:${format}}<extra></extra>`,
    });
    const gap = run[element("reference").value];
    return [
      {...curve(run.loss, ".4f"), showlegend: true},
      {...crosses(run.loss.not_finite, "y3", color, "%{fullData.name}: loss"), ...named},
      ...(gap ? [{...curve(gap, "+.3%"), yaxis: "y2"}] : []),
    ];
  });
  const gaps = runs.length > 1;
  const type = element("log-loss").checked ? "log" : "linear";
  draw("curves", traces, {
    height: gaps ? 620 : 400,
    showlegend: true,
    legend: {tracegroupgap: 0, uirevision: 1},
    xaxis: {...GRID, title: {text: "step"}, anchor: gaps ? "y2" : "y", zeroline: false},
    yaxis: {...GRID, title: {text: "loss"}, domain: [gaps ? 0.45 : 0, 1], type},
    yaxis2: {...GRID, title: {text: "gap", standoff: 10}, domain: [0, 0.4], tickformat: "+.3~%"},
    yaxis3: TOP,
  });
}

// The first and last step of each bucket.
function buckets({width, last_step, tensors}) {
  return tensors[0].amax.map((_, i) => [i * width + 1, Math.min((i + 1) * width, last_step)]);
}

const describe = ([first, last]) => (first < last ? `steps ${first} to ${last}` : `step ${first}`);
const chosenStats = (id) => runs[element(id).value].fp8;

// Starts at the tensor that saturated most.
function offerTensors() {
  const {tensors} = chosenStats("amax-run");
  const worst = tensors.map((tensor) => Math.max(...tensor.saturated));
  const choices = tensors.map((tensor, index) => [tensor.name, index]);
  offer(element("amax-tensor"), choices, worst.indexOf(Math.max(...worst)));
}

function drawAmax() {
  const stats = chosenStats("amax-run");
  const tensor = stats.tensors[element("amax-tensor").value];
  const spans = buckets(stats);
  const x = spans.map(([first, last]) => Math.floor((first + last) / 2));
  const series = (name, values, style) => ({
    ...line(x, values.map((value) => value || null)), name, line: style, text: spans.map(describe),
    hovertemplate: "%{text}: %{fullData.name} %{y:.4~g}<extra></extra>",
  });
  const over = {
    x: tensor.over.map((i) => x[i]), y: tensor.over.map((i) => tensor.amax[i]),
    name: "above the limit", mode: "markers", hoverinfo: "skip",
    marker: {color: COLOURS[2], size: 6},
  };
  const notFinite = crosses(tensor.not_finite.map((i) => x[i]), "y2", COLOURS[0], "amax");
  draw("amax", [
    series(`limit (${tensor.format})`, tensor.limit, {color: COLOURS[5], width: 3, shape: "hvh"}),
    series("amax", tensor.amax, {color: COLOURS[1], width: 1.4}),
    over,
    {...notFinite, name: "not finite"},
  ], {
    height: 340,
    showlegend: true,
    xaxis: {...GRID, title: {text: "step"}, zeroline: false},
    yaxis: {...GRID, title: {text: "magnitude"}, type: "log", exponentformat: "e",
            minorloglabels: "complete"},
    yaxis2: TOP,
  });
  element("amax-buckets").textContent = stats.width === 1 ? "" :
      `A point is the largest amax of ${stats.width} steps, with the limit of that step. ` +
      "It is marked if any of the steps was above its own limit.";
}

const roleOf = (tensor) => tensor.name.match(/\.(input|weight|grad_output)$/)?.[1];

function offerRoles() {
  const roles = new Set(chosenStats("heat-run").tensors.map(roleOf).filter(Boolean));
  offer(element("heat-role"), [["all", ""], ...[...roles].map((role) => [role, role])]);
}

function shownTensors() {
  const role = element("heat-role").value;
  return chosenStats("heat-run").tensors.filter((tensor) => !role || roleOf(tensor) === role);
}

function logShare(share) {
  if (share === null) return null;
  return share === 0 ? ZERO_SHARE : Math.max(Math.log10(share), SMALLEST_SHARE);
}

function drawHeat() {
  const stats = chosenStats("heat-run");
  const tensors = shownTensors();
  const spans = buckets(stats);
  const steps = spans.map(describe);
  const map = (key, xaxis) => ({
    type: "heatmap", xaxis, coloraxis: "coloraxis", hoverongaps: false,
    // One more than there are cells, so these are their edges.
    x: [0.5, ...spans.map(([, last]) => last + 0.5)],
    // The space also keeps plotly from dropping a row named, say, "constructor".
    y: tensors.map((tensor) => `${tensor.label}&nbsp;`),
    z: tensors.map((tensor) => tensor[key].map(logShare)),
    customdata: tensors.map((tensor) => tensor[key]),
    text: tensors.map(() => steps),
    hovertemplate: `%{y}<br>%{text}: %{customdata:.2~p} ${key}<extra></extra>`,
  });
  const title = (text, x) => ({
    text, x, y: 1, xref: "paper", yref: "paper", xanchor: "center", yanchor: "bottom",
    showarrow: false, font: {size: 13},
  });
  const axis = {title: {text: "step"}, showgrid: false, zeroline: false};
  const edge = 0.5 / -ZERO_SHARE;
  draw("heat", [map("saturated", "x"), map("underflowed", "x2")], {
    // Room for every name while that fits on about a screen, and always a pixel for every row.
    height: 110 + Math.max(190, Math.min(13 * tensors.length, 1140), tensors.length),
    margin: {t: 50, r: 20, b: 45, l: 70},
    minreducedwidth: 800,  // A long name is cut off before it squeezes the maps.
    annotations: [title("Saturated", 0.24), title("Underflowed", 0.76)],
    xaxis: {...axis, domain: [0, 0.485]},
    xaxis2: {...axis, domain: [0.515, 1], matches: "x"},
    yaxis: {type: "category", autorange: "reversed", showgrid: false, automargin: true,
            tickfont: {size: 10}, ticks: ""},
    coloraxis: {
      cmin: ZERO_SHARE, cmax: 0,
      colorscale: [[0, "#e9ecef"], [edge, "#e9ecef"], [edge, "#fdf0a6"], [0.35, "#fbb03b"],
                   [0.6, "#dd513a"], [0.8, "#84206b"], [1, "#160b39"]],
      colorbar: {
        title: {text: "elements"}, lenmode: "pixels", len: 220, thickness: 14, y: 1, yanchor: "top",
        tickvals: [ZERO_SHARE, -6, -4, -2, 0], ticktext: ["none", "0.0001%", "0.01%", "1%", "100%"],
      },
    },
  });
  element("heat-buckets").textContent =
      stats.width === 1 ? "" : `A cell is the largest share in ${stats.width} steps.`;
}

function showAmaxOf({points: [{pointNumber: [row]}]}) {
  element("amax-run").value = element("heat-run").value;
  offerTensors();
  element("amax-tensor").value = chosenStats("heat-run").tensors.indexOf(shownTensors()[row]);
  drawAmax();
  element("amax-run").scrollIntoView();
}

// Runs the steps now, and whenever the control changes.
function follow(id, ...steps) {
  element(id).onchange = () => steps.forEach((step) => step());
  element(id).onchange();
}

// The paired gap comes first, as it leaves out the difference between seeds.
const references = [["the first run", "gap"]];
if (runs.some((run) => run.paired_gap) && runs.some((run, i) => i > 0 && run.group === 0)) {
  references.unshift(["the first run's settings with the same seed", "paired_gap"]);
}
offer(element("reference"), references);
follow("reference", drawCurves);
element("log-loss").onchange = drawCurves;

const withStats = runs.flatMap((run, index) => (run.fp8 ? [[run.name, index]] : []));
if (withStats.length > 0) {
  offer(element("amax-run"), withStats);
  offer(element("heat-run"), withStats);
  follow("amax-run", offerTensors, drawAmax);
  follow("heat-run", offerRoles, drawHeat);
  element("amax-tensor").onchange = drawAmax;
  element("heat-role").onchange = drawHeat;
  element("heat").on("plotly_click", showAmaxOf);
}
