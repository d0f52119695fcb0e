// What the scripts share that draw the data of plots.py. page.py joins them into one.
// A `name` may only become text, and only a `label` goes to plotly.
"use strict";

const element = (id) => document.getElementById(id);
const {runs, groups, worst_first} = JSON.parse(element("data").textContent);

// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const GRID = {gridcolor: "#e4e7eb", zerolinecolor: "#7b8794", automargin: true};
// An axis from 0 to 1 over another, for marks that have no place on that one.
const overlay = (overlaying) => ({overlaying, range: [0, 1], fixedrange: true, visible: false});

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

// A title above a panel, at a place that is given as a share of the whole figure.
function panelTitle(text, x, y) {
  return {
    text: `<b>${text}</b>`, x, y, xref: "paper", yref: "paper", xanchor: "center",
    yanchor: "bottom", showarrow: false, font: {size: 13},
  };
}

function crosses(steps, colour, what) {
  return {
    x: steps, y: steps.map(() => 0.97), mode: "markers",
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

// Runs the steps now, and whenever the control changes.
function follow(id, ...steps) {
  element(id).onchange = () => steps.forEach((step) => step());
  element(id).onchange();
}
