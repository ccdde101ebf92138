// What a reader types, sorts and ticks goes into the address, and the server answers with the page.
import {drawCharts} from "./charts.js";
import {update} from "./update.js";

const REFRESH_MS = 3000, TYPING_MS = 200;
let timer, latestRequest = 0;

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest, started = performance.now();
  if (!document.hidden) {
    const text = await fetch(location.href).then((response) => response.text()).catch(() => null);
    if (request !== latestRequest) return;
    document.getElementById("offline").hidden = text !== null;
    const fresh = text && new DOMParser().parseFromString(text, "text/html").querySelector("main");
    if (fresh) show(fresh);
  }
  // A large folder is read less often, so that watching it takes little from its training.
  timer = setTimeout(refresh, Math.max(REFRESH_MS, 10 * (performance.now() - started)));
}

function show(fresh) {
  // What is being typed in or clicked stays under the hand, whatever changes above it.
  const held = document.activeElement.closest("#all-runs")?.querySelector("#controls");
  const top = held?.getBoundingClientRect().top;
  update(document.querySelector("main"), fresh);
  if (held?.isConnected) scrollBy(0, held.getBoundingClientRect().top - top);
  drawCharts();
}

function ask(key, values, delay = 0) {
  const address = new URL(location);
  address.searchParams.delete(key);
  for (const value of values) if (value) address.searchParams.append(key, value);
  history.replaceState(null, "", address);
  latestRequest++;  // An answer that is on its way is to an older question.
  clearTimeout(timer);
  timer = setTimeout(refresh, delay);
}

function ticked() {
  const keys = new URLSearchParams(location.search).getAll("tick");
  // The list of results has a row for each ticked folder, unless that has been deleted.
  const listed = [...document.querySelectorAll("#entries input")].map((box) => box.value);
  return document.getElementById("entries") ? keys.filter((key) => listed.includes(key)) : keys;
}

addEventListener("input", ({target}) => {
  if (target.name) return ask(target.name, [target.value], TYPING_MS);
  if (target.type !== "checkbox") return;
  const others = ticked().filter((key) => key !== target.value);
  ask("tick", target.checked ? [...others, target.value] : others);
  document.querySelector("[data-opens]").disabled = !ticked().length;
});

addEventListener("submit", (event) => {
  event.preventDefault();
  refresh();
});

addEventListener("click", ({target: {dataset}}) => {
  if (dataset.sort) ask("sort", [dataset.sort]);
  if ("showsAll" in dataset) ask("all", ["1"]);
  if (dataset.opens) {
    const address = new URL(dataset.opens, location);
    for (const key of ticked()) address.searchParams.append(dataset.ticksAs, key);
    location.assign(address);
  }
});

addEventListener("visibilitychange", refresh);
drawCharts();
// Back may bring a stored copy of the page as it was before its address changed.
const [visit] = performance.getEntriesByType("navigation");
timer = setTimeout(refresh, visit?.type === "back_forward" ? 0 : REFRESH_MS);
// This script waits for the chart library, and a quick reader may have typed or ticked by now.
for (const field of document.querySelectorAll("main input")) {
  const isChanged = field.value !== field.defaultValue || field.checked !== field.defaultChecked;
  if (isChanged) field.dispatchEvent(new Event("input", {bubbles: true}));
}
