// The losses, their gaps, the gradient norm and the learning rate, of groups or of runs.

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const ROW_PIXELS = 250;

// The panels that some subject has a curve for. A subject is a group or a run.
function panelsOf(subjects) {
  const kind = element("reference").value;
  const log = element("log-loss").checked;
  const gap = {hover: "+.3%", ticks: "+.3~%", zero: true};
  const paired = kind ? "Paired gap" : "Gap";
  return [
    {key: "loss", title: "Training loss", hover: ".4f", log},
    {key: "val_loss", title: "Validation loss", hover: ".4f", log, dots: true},
    {key: `${kind}gap`, title: `${paired} in training loss`, ...gap},
    {key: `${kind}val_gap`, title: `${paired} in validation loss`, ...gap, dots: true},
    {key: "grad_norm", title: "Gradient norm", hover: ".4~g", ticks: ".3~g", log},
    {key: "lr", title: "Learning rate", hover: ".4~g", ticks: ".3~g", zero: true, planned: true},
  ].filter(({key}) => subjects.some((subject) => subject[key]));
}

// The range of the y axis, in powers of ten if it is logarithmic, that leaves out the runs which
// lie far from most others. It is null if there are no such runs.
function rangeWithoutOutliers({key, log, zero}) {
  const drawable = (value) => value !== null && (!log || value > 0);
  const curves = runs.map((run) => run[key]?.values.filter(drawable) ?? [])
      .filter((values) => values.length > 0)
      .map((values) => (log ? values.map(Math.log10) : values));
  if (curves.length < 2) return null;
  const lows = curves.map((values) => Math.min(...values, ...(zero ? [0] : [])));
  const highs = curves.map((values) => Math.max(...values, ...(zero ? [0] : [])));
  // How many may be outliers: all the seeds of a group or a quarter of the runs, but at most half.
  const seeds = Math.max(...groups.map(({group}) => runs.filter((r) => r.group === group).length));
  const spare = Math.floor(Math.min(curves.length / 2, Math.max(1, seeds, curves.length / 4)));
  const low = lows.toSorted((a, b) => a - b)[spare];
  const high = highs.toSorted((a, b) => b - a)[spare];
  // Among few curves, one is an outlier only if the others would be a flat line.
  const factor = curves.length - spare > 3 ? 4 : 20;
  const floor = low - factor * (Math.max(...highs) - low);
  const ceiling = high + factor * (high - Math.min(...lows));
  const nearLows = lows.filter((value) => value >= floor);
  const nearHighs = highs.filter((value) => value <= ceiling);
  if (nearLows.length + nearHighs.length === 2 * curves.length) return null;
  const [bottom, top] = [Math.min(...nearLows), Math.max(...nearHighs)];
  if (bottom >= top) return null;
  return [bottom - 0.08 * (top - bottom), top + 0.12 * (top - bottom)];
}

// A triangle at the edge, at the step where the curve or its band is furthest beyond it.
function offScale(curve, panel, range, color) {
  const [bottom, top] = panel.log ? range.map((power) => 10 ** power) : range;
  return [[curve.high, top, 1, "up"], [curve.low, bottom, -1, "down"]].flatMap(
      ([band, edge, sign, direction]) => {
        const values = band ?? curve.values;
        const beyond = values.map((value) => (value === null ? 0 : sign * (value - edge)));
        const at = beyond.indexOf(Math.max(...beyond));
        return beyond[at] <= 0 ? [] : {
          x: [curve.steps[at]], y: [0.5 + 0.47 * sign], customdata: [values[at]], mode: "markers",
          marker: {symbol: `triangle-${direction}`, size: 11, color}, cliponaxis: false,
          hovertemplate:
              `%{fullData.name}<br>step %{x:d}: %{customdata:${panel.hover}}<extra></extra>`,
        };
      });
}

// One closed shape for each stretch of finite values.
function band({steps, low, high}, color) {
  const [x, y] = [[], []];
  for (let first = 0, end = 0; first < steps.length; first = ++end) {
    while (end < steps.length && low[end] !== null) ++end;
    const stretch = steps.slice(first, end);
    x.push(...stretch, ...stretch.toReversed(), null);
    y.push(...low.slice(first, end), ...high.slice(first, end).toReversed(), null);
  }
  return {x, y, mode: "none", fill: "toself", fillcolor: `${color}28`, hoverinfo: "skip"};
}

// Runs of one group share a colour, unless there is no other group.
function stylesOf(subjects) {
  const oneGroup = subjects.every((subject) => subject.group === 0);
  const seen = new Map();
  return subjects.map(({group}) => {
    const member = seen.get(group) ?? 0;
    seen.set(group, member + 1);
    const hue = oneGroup ? member : group;
    const dash = (oneGroup ? 0 : member) + Math.floor(hue / COLOURS.length);
    return {color: COLOURS[hue % COLOURS.length], dash: DASHES[dash % DASHES.length], width: 1.4};
  });
}

// Gives a panel its place in two columns, and returns the names of its axes.
function place(layout, panel, index, count, range) {
  const [rows, columns] = [Math.ceil(count / 2), Math.min(count, 2)];
  const left = index % 2 ? 0.54 : 0;
  const right = columns === 1 || index % 2 ? 1 : 0.46;
  const top = 1 - Math.floor(index / 2) / (rows - 0.24);
  const bottom = Math.max(0, top - 0.76 / (rows - 0.24));
  const [own, marks] = [index ? index + 1 : "", index + count + 1];
  layout[`xaxis${own}`] = {
    ...GRID, domain: [left, right], anchor: `y${own}`, zeroline: false,
    matches: index ? "x" : undefined, title: {text: index + 2 >= count ? "step" : ""},
  };
  layout[`yaxis${own}`] = {
    ...GRID, domain: [bottom, top], anchor: `x${own}`, type: panel.log ? "log" : "linear",
    tickformat: panel.ticks, minorloglabels: "complete", nticks: 7,
    rangemode: panel.zero ? "tozero" : "normal", ...(range && {range}),
  };
  layout[`yaxis${marks}`] = {...overlay(`y${own}`), anchor: `x${own}`};
  layout.annotations.push(panelTitle(panel.title, (left + right) / 2, top));
  return {xaxis: `x${own}`, yaxis: `y${own}`, marks: `y${marks}`};
}

function drawCurves() {
  const subjects = element("subjects").value === "groups" ? groups : runs;
  const styles = stylesOf(subjects);
  const panels = panelsOf(subjects);
  const layout = {
    height: 80 + ROW_PIXELS * Math.max(1.4, Math.ceil(panels.length / 2)),
    showlegend: true,
    legend: {
      tracegroupgap: 0, uirevision: element("subjects").value,
      ...(subjects.length <= COLOURS.length && {orientation: "h", y: 1.04, yanchor: "bottom"}),
    },
    annotations: [],
  };
  const [bands, lines, outliers, listed] = [[], [], new Set(), new Set()];
  panels.forEach((panel, index) => {
    const whole = panel.planned || element("fit-outliers").checked;
    const range = whole ? null : rangeWithoutOutliers(panel);
    const {xaxis, yaxis, marks} = place(layout, panel, index, panels.length, range);
    subjects.forEach((subject, number) => {
      const curve = subject[panel.key];
      if (!curve) return;
      const style = styles[number];
      const named = {
        name: subject.label, legendgroup: `${number}`, showlegend: false, xaxis, yaxis,
      };
      if (curve.low) bands.push({...band(curve, style.color), ...named});
      const dots = panel.dots && curve.steps.length <= 30;
      lines.push({
        ...line(curve.steps, curve.values), ...named, line: style, showlegend: !listed.has(number),
        ...(dots && {mode: "lines+markers", marker: {size: 5}}),
        hovertemplate: `%{fullData.name}<br>step %{x:d}: %{y:${panel.hover}}<extra></extra>`,
      });
      listed.add(number);
      const edges = range ? offScale(curve, panel, range, style.color) : [];
      if (edges.length > 0) outliers.add(subject.name);
      if (curve.not_finite) edges.push(crosses(curve.not_finite, style.color, "%{fullData.name}"));
      lines.push(...edges.map((trace) => ({...trace, ...named, yaxis: marks})));
    });
  });
  draw("curves", [...bands, ...lines], layout);
  element("outliers").textContent =
      outliers.size ? `Off the scale: ${[...outliers].join(", ")}.` : "";
}

offer(element("subjects"), [...(groups.length ? [["groups", "groups"]] : []), ["runs", "runs"]]);
// The paired gap comes first, as it leaves out the difference between seeds.
const canPair = groups.length > 1 && groups.slice(1).some((group) => group.paired_gap);
offer(element("reference"), [
  ...(canPair ? [["the reference's settings with the same seed", "paired_"]] : []),
  ["the reference", ""],
]);
for (const id of ["reference", "log-loss", "fit-outliers"]) element(id).onchange = drawCurves;
follow("subjects", drawCurves);
