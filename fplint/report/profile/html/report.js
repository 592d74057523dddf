// Sorting, filtering and copying. The report reads without any of it.

function enliven(report) {
  report.querySelectorAll(".snippet").forEach(copyable);
  for (const section of report.querySelectorAll(".sortable")) {
    sortable(section.querySelector("table"));
    filterable(section);
  }
  report.querySelectorAll(".heat-map").forEach((map) => walkable(map, report));
  report.addEventListener("click", (event) => {
    const column = event.target.closest("[data-layer]");
    if (column) reveal(report.querySelector(".layers"), column.dataset.layer);
  });
}

// The arrow keys step through the layers, and Enter opens one in the table.
function walkable(map, report) {
  const columns = [...map.querySelectorAll("[data-layer]")];
  const caption = map.parentElement.querySelector(".picked");
  let at = 0;
  const pick = (place) => {
    columns[at].classList.remove("current");
    at = Math.min(Math.max(place, 0), columns.length - 1);
    columns[at].classList.add("current");
    caption.textContent = [...columns[at].querySelectorAll("title")].map((title) => title.textContent).join("; ");
  };
  map.addEventListener("focus", () => map.matches(":focus-visible") && pick(at));
  map.addEventListener("keydown", (event) => {
    const place = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: columns.length }[event.key];
    if (event.key === "Enter") reveal(report.querySelector(".layers"), columns[at].dataset.layer);
    else if (place !== undefined) pick(place);
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
}

function copyable(snippet) {
  const code = snippet.querySelector("code");
  const button = snippet.querySelector("button");
  const label = button.textContent;
  button.hidden = false;
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Plain HTTP and some frames have no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = label), 2000);
  });
}

function sortable(table) {
  const collator = new Intl.Collator("en", { numeric: true });
  // Python writes "inf" and "nan", and both sort as the largest.
  const number = (key) => (Number.isFinite(Number(key)) ? Number(key) : Number.MAX_VALUE);
  const compare = (a, b) =>
    "key" in a.dataset ? number(a.dataset.key) - number(b.dataset.key) : collator.compare(a.textContent, b.textContent);

  for (const button of table.tHead.querySelectorAll(".sort")) {
    const heading = button.parentElement;
    const cell = (body) => body.rows[0].cells[heading.cellIndex];
    button.addEventListener("click", () => {
      const order = { ascending: "descending", descending: "ascending" }[heading.ariaSort] ?? button.dataset.first;
      table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      heading.ariaSort = order;
      const sign = order === "ascending" ? 1 : -1;
      table.append(...[...table.tBodies].sort((a, b) => sign * compare(cell(a), cell(b))));
      table.parentElement.scrollTop = 0;
    });
  }
}

// A number matches only itself as a part of a path: 1 finds block 1, and not block 10, fp16 or line 1.
function pattern(word) {
  const before = /^\d/.test(word) ? "(?<![^.\\s])" : "";
  const after = /^\d+$|\.\d+$/.test(word) ? "(?!\\d)" : "";
  return new RegExp(before + word.replace(/\W/g, "\\$&") + after);
}

function filterable(section) {
  const input = section.querySelector("input");
  const table = section.querySelector("table");
  const bodies = [...table.tBodies];
  const words = (body) => [...body.rows[0].querySelectorAll(".text")].map((cell) => cell.textContent).join(" ");
  const texts = bodies.map((body) => words(body).toLowerCase());
  const filter = () => {
    const wanted = input.value.toLowerCase().split(/\s+/).map(pattern);
    bodies.forEach((body, index) => (body.hidden = !wanted.every((word) => word.test(texts[index]))));
    section.querySelector("output").value = `${bodies.filter((body) => !body.hidden).length} of ${bodies.length}`;
  };
  input.addEventListener("input", filter);
  input.addEventListener("keydown", (event) => event.stopPropagation()); // a notebook takes letters as commands
  input.parentElement.hidden = false;
  filter();
}

function reveal(section, layer) {
  const input = section.querySelector("input");
  input.value = "";
  input.dispatchEvent(new Event("input"));
  const body = section.querySelector(`[data-row="${layer}"]`);
  body.querySelector("details").open = true;
  body.querySelector("summary").focus({ preventScroll: true });
  body.scrollIntoView({ block: "center" });
}
