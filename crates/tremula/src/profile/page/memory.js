// The host's memory: its parts, the live temporaries over the schedule, and the budget.

const PART_COLOURS = { constants: "grey", variables: "teal", "optimizer state": "amber", temporaries: "blue" };

/** Where each place of the schedule ends: by measured time if there is any, or else by count. */
function scheduleEnds({ schedule }) {
  const uses = new Map();
  for (const row of schedule) uses.set(row, (uses.get(row) ?? 0) + 1);
  const nanoseconds = (row) => (row === null ? 0 : (1e9 * figures.steps[row].seconds) / uses.get(row));
  let end = 0;
  return schedule.map((row) => (end += figures.time ? Math.max(nanoseconds(row), 1) : 1));
}

function describePlace(place) {
  const step = figures.steps[figures.memory.schedule[place]];
  return step ? [opsOf(step), step.origin] : ["a call"];
}

/** The chart of live bytes. `choose` is given the place that is clicked. */
function liveChart(memory, choose) {
  const [left, top, bottom] = [62, 18, 168];
  const [ends, arena] = [scheduleEnds(memory), Math.max(memory.parts.at(-1)[1], 1)];
  const y = (bytes) => bottom - (bytes / arena) * (bottom - top);
  let [chosen, fullest] = [memory.peak, []];

  const canvas = chart("Live temporaries over the schedule", bottom + 21, (pen, width, colour) => {
    const columns = Math.max(width - left, 1);
    const column = (moment) => Math.min(Math.floor((moment / ends.at(-1)) * columns), columns - 1);
    // The fullest place in each column of pixels, so that no peak is too short to be seen.
    fullest = [];
    memory.live.forEach((bytes, place) => {
      for (let x = column(ends[place - 1] ?? 0); x <= column(ends[place]); x++) {
        if (!(memory.live[fullest[x]] >= bytes)) fullest[x] = place;
      }
    });
    const unit = 1024 ** Math.floor(Math.log2(arena) / 10);
    for (const tick of ticks(0, arena / unit, 4)) {
      pen.fillStyle = colour("line");
      pen.fillRect(left, Math.round(y(tick * unit)), columns, 1);
      pen.fillStyle = colour("soft");
      pen.fillText(tick ? `${+tick.toPrecision(6)} ${size(unit).split(" ")[1]}` : "0", 0, y(tick * unit));
    }
    const outline = new Path2D();
    fullest.forEach((place, x) => [x, x + 1].forEach((edge) => outline.lineTo(left + edge, y(memory.live[place]))));
    Object.assign(pen, { strokeStyle: colour("blue"), fillStyle: colour("blue"), lineWidth: 1.25 });
    pen.stroke(outline);
    outline.lineTo(width, bottom);
    outline.lineTo(left, bottom);
    pen.globalAlpha = 0.16;
    pen.fill(outline);
    pen.globalAlpha = 1;
    drawAxis(pen, colour, [left, width, bottom], [0, ends.at(-1)], Boolean(figures.time));

    const [x, bytes] = [left + column(((ends[chosen - 1] ?? 0) + ends[chosen]) / 2), memory.live[chosen]];
    Object.assign(pen, { fillStyle: colour("ink"), textAlign: x > width - 60 ? "right" : x < left + 60 ? "left" : "center" });
    pen.fillRect(x, y(bytes), 1, bottom - y(bytes));
    pen.beginPath();
    pen.arc(x + 0.5, y(bytes), 3, 0, 2 * Math.PI);
    pen.fill();
    const label = [`${chosen === memory.peak ? "peak " : ""}${size(bytes)}`, x, y(bytes) - 11];
    Object.assign(pen, { strokeStyle: colour("card"), lineWidth: 4, lineJoin: "round" }).strokeText(...label);
    pen.fillText(...label);
  });

  const placeAt = (event) => fullest[Math.floor(event.offsetX - left)];
  const select = (place) => {
    chosen = place ?? chosen;
    choose(chosen);
    canvas.redraw();
  };
  canvas.onpointermove = (event) => {
    const place = placeAt(event);
    showTip(event, place !== undefined && [`${size(memory.live[place])} live`, ...describePlace(place)]);
  };
  canvas.onclick = (event) => select(placeAt(event));
  canvas.ondblclick = () => select(memory.peak);
  choose(chosen);
  return canvas;
}

function budgetAdvice({ budget, planned_peak: peak }) {
  if (!budget || peak <= budget.bytes) return null;
  const excess = peak - budget.bytes;
  const saves = { title: "Saves", value: (remedy) => remedy.saved_bytes, show: size };
  const remedies = budget.remedies.Ok
    ? remedyTable(budget.remedies.Ok, [saves], (remedy) => remedy.saved_bytes >= excess)
    : el("p", "soft", `No remedy could be tried: ${budget.remedies.Err}`);
  const heading = el("h3", "bad", `Over the budget of ${size(budget.bytes)} by ${size(excess)}`);
  return el("div", "columns", el("div", { id: "budget" }, heading, remedies));
}

function memorySection() {
  const { memory } = figures;
  const others = ["violet", "rose", "line"];
  const parts = memory.parts.map(([name, value]) => ({ name, value, colour: PART_COLOURS[name] ?? others.shift() }));
  const notable = parts.filter((part) => part.value > memory.planned_peak / 2000);
  const live = el("div", { id: "live" });
  const list = (place) => {
    const tensors = memory.temporaries.filter(({ start, end }) => start <= place && place < end);
    const when = place === memory.peak ? "at the peak" : "at the mark";
    const heading = el("h3", {}, `Live ${when} `, el("span", "soft", `· ${describePlace(place)[0]}`));
    live.replaceChildren(heading, tensorTable(tensors, 5));
  };
  const curve = memory.temporaries.length > 0 && [
    el("div", "columns", el("div", {}, el("h3", {}, "Live temporaries"), liveChart(memory, list))),
    el("p", "note", `Over ${figures.time ? "the steps' measured times" : "the steps"}, with a loop's body once. Click to list what is live.`),
  ];
  const held = el("div", { id: "held" }, el("h3", {}, "Held all along"), tensorTable(memory.held, 5));
  const tensors = el("div", "columns", curve && live, held);
  return section("memory", "Memory", "planned", memory.in_files > 0 ? el("span", "soft", `besides ${size(memory.in_files)} in files`) : [], stack(parts), legend(notable, size), budgetAdvice(memory), curve, tensors);
}
