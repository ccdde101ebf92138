// Filters and sorts tables. A table of runs comes as data, and only its first matches are drawn.
const MOST_ROWS = 200;
const REFRESH_MS = 15000;
const COMPARE = {
  "=": (a, b) => a === b, "!=": (a, b) => a !== b,
  "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b,
};

function valueOf(cell) {
  const text = String(cell ?? "").trim().toLowerCase();
  return text === "" || isNaN(text) ? text : Number(text);
}

// Each word must match: `column>=value` compares, and anything else is searched for.
function matcher(query, columns) {
  const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    const [, name, operator, wanted] = word.match(/^([\w.]+)(<=|>=|!=|=|<|>)(.+)$/) ?? [];
    const column = columns.indexOf(name);
    if (column < 0) return (values) => values.some((value) => String(value).includes(word));
    return (values) => values[column] !== "" && COMPARE[operator](values[column], valueOf(wanted));
  });
  return (row) => tests.every((test) => test(row.values));
}

function drawRun(table, cells) {
  const row = document.createElement("tr");
  for (const [index, cell] of cells.entries()) {
    let holder = row.insertCell();
    if (index === 0) {
      holder = holder.appendChild(document.createElement("a"));
      holder.href = table.dataset.link + encodeURIComponent(cell);
    }
    holder.textContent = typeof cell === "number" && !Number.isInteger(cell) ? Number(cell.toPrecision(4)) : cell ?? "";
  }
  return row;
}

function readRows(table) {
  const data = document.getElementById(`${table.id}-data`);
  if (!data) {
    return [...table.tBodies[0].rows].map((row) => ({
      values: [...row.cells].map((cell) => valueOf(cell.textContent)), draw: () => row,
    }));
  }
  const [header, ...rows] = JSON.parse(data.textContent);
  const head = table.createTHead().insertRow();
  for (const name of header) head.appendChild(document.createElement("th")).textContent = name;
  table.createTBody();
  return rows.map((cells) => ({values: cells.map(valueOf), draw: () => drawRun(table, cells)}));
}

for (const box of document.querySelectorAll("[data-filters]")) {
  const table = document.getElementById(box.dataset.filters);
  const rows = readRows(table);
  const heads = [...table.tHead.rows[0].cells];
  const isTicked = (row) => !table.dataset.link && row.draw().querySelector(":checked");
  function show() {
    const matches = matcher(box.value, heads.map((head) => head.textContent.toLowerCase().replaceAll(" ", "_")));
    const found = rows.filter((row) => matches(row) || isTicked(row));
    const drawn = table.dataset.link ? found.slice(0, MOST_ROWS) : found;
    table.tBodies[0].replaceChildren(...drawn.map((row) => row.draw()));
    box.parentElement.querySelector("output").value =
      `${found.length} of ${rows.length}` + (drawn.length < found.length ? `, showing the first ${drawn.length}` : "");
  }
  for (const [column, head] of heads.entries()) {
    head.onclick = () => {
      const sign = head.ariaSort === "ascending" ? -1 : 1;
      for (const other of heads) other.ariaSort = null;
      head.ariaSort = sign > 0 ? "ascending" : "descending";
      rows.sort(({values: {[column]: a}}, {values: {[column]: b}}) =>
        (a === "") - (b === "") || sign * (typeof a === "number" && typeof b === "number" ? a - b : String(a).localeCompare(b)));
      show();
    };
  }
  box.oninput = show;
  show();
}

// Reloading would undo what the reader has typed, ticked or sorted.
if (document.querySelector("meta[name=running]")) {
  setInterval(() => {
    const typed = [...document.querySelectorAll("[data-filters]")].some((box) => box.value);
    if (!typed && !document.querySelector(":checked, [aria-sort]")) location.reload();
  }, REFRESH_MS);
}
