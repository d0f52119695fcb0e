// One run's tensors: the worst of them, the heat maps, and the amax of one tensor.

// Powers of ten. Smaller shares take the colour of the smallest, and zero lies below that.
const SMALLEST_SHARE = -7;
const ZERO_SHARE = -8;
const BEST_SNR_DB = 35;  // A little above what E4M3 reaches.

const chosenStats = () => runs[element("run").value].fp8;

// The steps of the records behind each column.
function describeColumns({width, ends}) {
  return ends.map((last) => {
    const first = last - (last - 1) % width;
    return first < last ? `steps ${first} to ${last}` : `step ${last}`;
  });
}

function listWorst() {
  const {worst, worst_table: [titles, ...lines]} = chosenStats();
  const row = (tag, texts) => {
    const tr = document.createElement("tr");
    tr.append(...texts.map((textContent, index) => Object.assign(
        document.createElement(tag), {textContent, className: index < 2 ? "text" : "number"})));
    return tr;
  };
  const table = element("worst");
  table.replaceChildren();
  table.createTHead().append(row("th", titles));
  table.createTBody().append(...lines.map(
      (line, index) => Object.assign(row("td", line), {onclick: () => showAmaxOf(worst[index])})));
}

// Starts at the worst tensor.
function offerTensors() {
  const {tensors, worst} = chosenStats();
  element("amax-tensor").replaceChildren(...tensors.map(({name}, i) => new Option(name, i)));
  element("amax-tensor").value = worst[0] ?? 0;
}

function drawAmax() {
  const stats = chosenStats();
  const tensor = stats.tensors[element("amax-tensor").value];
  const x = stats.ends.map((last) => last - Math.floor((last - 1) % stats.width / 2));
  const series = (name, values, style) => ({
    ...line(x, values.map((value) => value || null)), name, line: style,
    text: describeColumns(stats),
    hovertemplate: "%{text}: %{fullData.name} %{y:.4~g}<extra></extra>",
  });
  const over = {
    x: tensor.over.map((i) => x[i]), y: tensor.over.map((i) => tensor.amax[i]),
    name: "above the limit", mode: "markers", hoverinfo: "skip",
    marker: {color: COLOURS[2], size: 6},
  };
  const notFinite = crosses(tensor.not_finite.map((i) => x[i]), COLOURS[0], "amax");
  draw("amax", [
    series(`limit (${tensor.format})`, tensor.limit, {color: COLOURS[5], width: 3, shape: "hvh"}),
    series("amax", tensor.amax, {color: COLOURS[1], width: 1.4}),
    over,
    {...notFinite, name: "not finite", yaxis: "y2"},
  ], {
    height: 340,
    showlegend: true,
    xaxis: {...GRID, title: {text: "step"}, zeroline: false},
    yaxis: {...GRID, title: {text: "magnitude"}, type: "log", exponentformat: "e",
            minorloglabels: "complete"},
    yaxis2: overlay("y"),
  });
  element("amax-buckets").textContent = stats.width === 1 ? "" :
      `A point is the largest amax of ${stats.width} steps, with the limit of that step. ` +
      "It is marked if any of the steps was above its own limit.";
}

function showAmaxOf(index) {
  element("amax-tensor").value = index;
  drawAmax();
  element("amax-tensor").scrollIntoView();
}

const roleOf = (tensor) => tensor.name.match(/\.(input|weight|grad_output)$/)?.[1];

function offerRoles() {
  const roles = new Set(chosenStats().tensors.map(roleOf).filter(Boolean));
  offer(element("heat-role"), [["all", ""], ...[...roles].map((role) => [role, role])]);
}

function shownTensors() {
  const role = element("heat-role").value;
  return chosenStats().tensors.filter((tensor) => !role || roleOf(tensor) === role);
}

function logShare(share) {
  if (share === null) return null;
  return share === 0 ? ZERO_SHARE : Math.max(Math.log10(share), SMALLEST_SHARE);
}

// The colours of the SNR and of the shares. Each bar lies above the given part of the figure.
function colourAxes(snr, shares) {
  const bar = ([x, end]) => ({
    orientation: "h", x: (x + end) / 2, len: 0.3, thickness: 10, y: 1, yanchor: "bottom", ypad: 24,
    tickfont: {size: 10}, outlinewidth: 0,
  });
  const edge = 0.5 / -ZERO_SHARE;
  return {
    coloraxis: {
      cmin: ZERO_SHARE, cmax: 0,
      colorscale: [[0, "#e9ecef"], [edge, "#e9ecef"], [edge, "#fdf0a6"], [0.35, "#fbb03b"],
                   [0.6, "#dd513a"], [0.8, "#84206b"], [1, "#160b39"]],
      colorbar: {...bar(shares), tickvals: [ZERO_SHARE, -6, -4, -2, 0],
                 ticktext: ["none", "0.0001%", "0.01%", "1%", "100%"]},
    },
    coloraxis2: {
      cmin: 0, cmax: BEST_SNR_DB,
      colorscale: [[0, "#0b0c2e"], [0.35, "#253494"], [0.5, "#1d91c0"], [0.62, "#7fcdbb"],
                   [0.75, "#c7e9b4"], [1, "#ffffcc"]],
      colorbar: {...bar(snr), ticksuffix: " dB", dtick: 10},
    },
  };
}

function drawHeat() {
  const stats = chosenStats();
  const tensors = shownTensors();
  const steps = describeColumns(stats);
  const share = {colour: logShare, coloraxis: "coloraxis", hover: "%{customdata:.2~p}"};
  const maps = [
    {key: "snr_db", title: "SNR", colour: (decibels) => decibels, coloraxis: "coloraxis2",
     hover: "%{customdata:.1f} dB"},
    {key: "underflowed", title: "Underflow", ...share},
    {key: "saturated", title: "Saturation", ...share},
  ].filter(({key}) => key !== "snr_db" || stats.tensors.some((t) => t[key].some(Number.isFinite)));
  const domains = maps.map((_, i) => [i, i + 0.95].map((edge) => edge / (maps.length - 0.05)));
  const suffix = (index) => (index ? index + 1 : "");
  const traces = maps.map(({key, title, colour, coloraxis, hover}, index) => ({
    type: "heatmap", name: title, xaxis: `x${suffix(index)}`, coloraxis, hoverongaps: false,
    // One more than there are cells, so these are their edges.
    x: [0, ...stats.ends].map((last) => last + 0.5),
    // The space also keeps plotly from dropping a row named, say, "constructor".
    y: tensors.map((tensor) => `${tensor.label}&nbsp;`),
    z: tensors.map((tensor) => tensor[key].map(colour)),
    customdata: tensors.map((tensor) => tensor[key]),
    text: tensors.map(() => steps),
    hovertemplate: `%{y}<br>%{text}: ${title} ${hover}<extra></extra>`,
  }));
  const xaxes = domains.map((domain, index) => [`xaxis${suffix(index)}`, {
    domain, title: {text: "step"}, showgrid: false, zeroline: false,
    range: [0.5, stats.last_step + 0.5], matches: index ? "x" : undefined,
  }]);
  draw("heat", traces, {
    // Room for every name while that fits on about a screen, and always a pixel for every row.
    height: 140 + Math.max(120, Math.min(13 * tensors.length, 1140), tensors.length),
    margin: {t: 80, r: 20, b: 45, l: 70},
    minreducedwidth: 800,  // A long name is cut off before it squeezes the maps.
    annotations: domains.map(([from, to], i) => panelTitle(maps[i].title, (from + to) / 2, 1)),
    ...Object.fromEntries(xaxes),
    yaxis: {type: "category", autorange: "reversed", showgrid: false, automargin: true,
            tickfont: {size: 10}, ticks: ""},
    ...colourAxes(domains[0], [domains.at(-2)[0], 1]),
  });
  element("heat-buckets").textContent =
      stats.width === 1 ? "" : `A cell is the worst value in ${stats.width} steps.`;
}

const withStats = worst_first.filter((index) => runs[index].fp8);
if (withStats.length > 0) {
  offer(element("run"), withStats.map((index) => [runs[index].choice, index]));
  follow("run", listWorst, offerRoles, drawHeat, offerTensors, drawAmax);
  element("amax-tensor").onchange = drawAmax;
  element("heat-role").onchange = drawHeat;
  element("heat").on("plotly_click", ({points: [{pointNumber: [row]}]}) =>
    showAmaxOf(chosenStats().tensors.indexOf(shownTensors()[row])));
}
