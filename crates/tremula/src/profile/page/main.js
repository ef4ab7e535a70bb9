// The headline figures, and the page as a whole.

function card(title, word, figure, detail, tone = "") {
  return el("div", "card", el("header", {}, title, basis(word)), el("strong", tone, figure), el("p", {}, detail));
}

function timeCards({ seconds, fastest_seconds: fastest, runs, steps, machine }) {
  const [flops, bytes] = [steps.flops / seconds, steps.bytes / seconds];
  const ofPeak = (rate, peak, kind) => (peak ? `${percent(rate / peak)} of the ${kind} peak of ${giga(peak)}` : "");
  return [
    card("Time of a run", "measured", duration(seconds), `mean of ${count(runs)}; the fastest took ${duration(fastest)}`),
    flops > 0
      ? card("Compute", "measured", `${giga(flops)} GFLOP/s`, ofPeak(flops, machine.flop_rate, "float32"))
      : card("Traffic", "measured", `${giga(bytes)} GB/s`, ofPeak(bytes, machine.byte_rate, "memory's")),
  ];
}

function memoryCard({ planned_peak: peak, budget, parts }) {
  const isOver = budget && peak > budget.bytes;
  const detail = budget ? `${isOver ? "over" : "within"} the budget of ${size(budget.bytes)}` : `${size(parts.at(-1)[1])} of it temporaries`;
  return card("Peak memory", "planned", size(peak), detail, isOver ? "bad" : "");
}

function ipuCard() {
  if (!estimate) return card("On an IPU", "estimated", "No estimate", "The reason is below.", "soft");
  const { machine, ipus } = estimate;
  const tile = percent(fullestIpu().fullest_tile_bytes / machine.tile_bytes);
  const detail = `fullest of ${count(machine.tiles)} tiles at ${tile}; ${duration(totalCycles() / machine.clock_hertz)} a run; uncalibrated`;
  return card(`On ${ipus.length} × ${machine.name}`, "estimated", fitsIpu() ? "Fits" : "Does not fit", detail, fitsIpu() ? "good" : "bad");
}

function showPage() {
  const { title, inputs, time, steps, memory } = figures;
  const host = time && `${counted(time.machine.threads, "thread")}, ${time.machine.instruction_set}`;
  const timeline = time && timelineSection();
  document.title = `Profile of ${title}`;
  const parts = [
    el("h1", {}, document.title),
    el("p", "soft", [inputs, counted(steps.length, "step"), host].filter(Boolean).join(" · ")),
    el("div", "cards", time && timeCards(time), memoryCard(memory), ipuCard()),
    timeline,
    costSection(timeline?.highlight),
    memorySection(),
    ipuSection(),
  ];
  document.querySelector("main").append(...parts.filter(Boolean));
}

showPage();
