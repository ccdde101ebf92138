// Draws the charts that are near the screen, with their controls, and again when their data change.
const ZOOM_STEP = 250;
const drawn = new WeakMap();
const near = new Set();

const watcher = new IntersectionObserver((entries) => {
  for (const {target, isIntersecting} of entries) {
    if (!isIntersecting) near.delete(target);
    else if (!near.has(target)) draw(target);
  }
}, {rootMargin: "1000px"});

export function drawCharts() {
  for (const chart of near) if (!chart.isConnected) near.delete(chart);
  for (const [index, chart] of document.querySelectorAll(".chart").entries()) {
    if (near.has(chart) || (index < 6 && !drawn.has(chart))) draw(chart);
    watcher.observe(chart);
  }
}

// The scale, the zoom and the hidden curves of a chart last as long as the browser's tab.
function storageKey(chart) {
  const {pathname, searchParams} = new URL(chart.dataset.src, location);
  return [pathname, ...["in", "run", "tick"].map((key) => searchParams.getAll(key).sort())].join(" ");
}

function metricOf(chart) {
  return new URL(chart.dataset.src, location).searchParams.get("metric");
}

function choices(chart) {
  const {metric, ...chosen} = JSON.parse(sessionStorage.getItem(storageKey(chart))) ?? {};
  // Another metric has other units.
  return {scale: [], hide: [], ...chosen, ...(metric !== metricOf(chart) && {y: []})};
}

function remember(chart, change) {
  const chosen = {...choices(chart), ...change, metric: metricOf(chart)};
  sessionStorage.setItem(storageKey(chart), JSON.stringify(chosen));
  for (const link of chart.parentElement.querySelectorAll(".downloads a")) link.href = asChosen(chart, link.href);
}

function choose(chart, change) {
  remember(chart, change);
  drawn.get(chart).text = null;
  draw(chart);
}

function asChosen(chart, link) {
  const address = new URL(link, location);
  for (const [key, values] of Object.entries(choices(chart))) {
    address.searchParams.delete(key);
    for (const value of values) address.searchParams.append(key, value);
  }
  return address;
}

async function draw(chart) {
  near.add(chart);
  remember(chart, {});
  const state = drawn.get(chart) ?? {requests: 0};
  drawn.set(chart, state);
  const request = ++state.requests, address = asChosen(chart, chart.dataset.src);
  if (chart.clientWidth) address.searchParams.set("width", chart.clientWidth);
  const response = await fetch(address).catch(() => null);
  const text = response?.ok && await response.text();
  // One that is being dragged waits for the next refresh.
  const isHeld = state.text && chart.matches(":active");
  if (!text || request !== state.requests || text === state.text || isHeld) return;
  state.text = text;
  const spec = JSON.parse(text), controls = spec.usermeta;
  // While it is empty the page would jump.
  chart.style.minHeight = `${chart.offsetHeight}px`;
  const focused = chart.contains(document.activeElement) && document.activeElement.ariaLabel;
  state.embedded?.finalize();
  state.embedded = await vegaEmbed(chart, spec, {renderer: "svg", actions: false});
  chart.style.minHeight = 0;
  if (controls.spacing) {
    const {view} = state.embedded;
    view.addSignalListener("zoom", (_, ranges) => {
      state.requests++;  // An answer that is on its way has the former zoom.
      if (!Object.keys(ranges).length) return choose(chart, {x: [], y: []});
      view.runAfter(() => remember(chart, {x: ends(view.scale("x")), y: ends(view.scale("y"))}));
    });
  }
  addButtons(chart, controls.spacing);
  if (controls.curves.length > 1) enableLegend(chart, controls.curves, focused);
}

function ends(scale) {
  return scale.invert ? scale.domain() : [];
}

function addButtons(chart, spacing) {
  const holder = chart.parentElement.querySelector(".controls");
  if (!spacing) return holder.replaceChildren();
  const other = spacing === "log" ? "linear" : "log";
  const buttons = [
    [`${other} scale`, `Use a ${other} scale`, () => choose(chart, {scale: [other], y: []})],
    ["+", "Zoom in (or Ctrl and the wheel; drag to move)", () => zoom(chart, -ZOOM_STEP)],
    ["−", "Zoom out", () => zoom(chart, ZOOM_STEP)],
    ["fit", "Undo the zoom", () => choose(chart, {x: [], y: []})],
  ];
  for (const [index, [textContent, title, onclick]] of buttons.entries()) {
    const button = holder.children[index] ?? holder.appendChild(document.createElement("button"));
    Object.assign(button, {type: "button", textContent, title, onclick});
  }
}

function zoom(chart, deltaY) {
  const plot = chart.querySelector(".role-frame .background"), box = plot.getBoundingClientRect();
  const centre = {clientX: box.x + box.width / 2, clientY: box.y + box.height / 2};
  plot.dispatchEvent(new WheelEvent("wheel", {...centre, deltaY, ctrlKey: true, bubbles: true}));
}

function enableLegend(chart, curves, focused) {
  for (const label of chart.querySelectorAll(".role-legend-label text")) {
    const name = String(label.__data__.datum.value), {hide} = choices(chart);
    if (!curves.includes(name)) continue;
    const toggle = () => {
      const hidden = hide.includes(name) ? hide.filter((other) => other !== name) : [...hide, name];
      if (!curves.every((curve) => hidden.includes(curve))) choose(chart, {hide: hidden});
    };
    const entry = label.parentElement.parentElement;
    entry.classList.add("switch");
    Object.assign(entry, {role: "switch", tabIndex: 0, ariaLabel: name, ariaChecked: !hide.includes(name)});
    entry.onclick = toggle;
    entry.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggle();
    };
    if (name === focused) entry.focus({preventScroll: true});
  }
}
