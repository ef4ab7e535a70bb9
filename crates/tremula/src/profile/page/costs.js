// The table of layers, steps and kernels.

const passParts = (seconds) => PASSES.map((name, at) => ({ name, colour: PASS_COLOURS[at], value: seconds[at] }));
const ownPass = (step) => PASSES.map((pass) => (pass === step.pass ? step.seconds : 0));

function kernelRows() {
  const kernels = new Map();
  for (const step of figures.steps) {
    const empty = { name: step.kernel, steps: 0, seconds: 0, flops: 0, bytes: 0, pass_seconds: PASSES.map(() => 0) };
    const kernel = kernels.get(step.kernel) ?? kernels.set(step.kernel, empty).get(step.kernel);
    for (const figure of ["steps", "seconds", "flops", "bytes"]) kernel[figure] += step[figure];
    kernel.pass_seconds[PASSES.indexOf(step.pass)] += step.seconds;
  }
  return [...kernels.values()];
}

/** The measured columns, of which the first is the time. */
function timeColumns(rows) {
  const { seconds: whole, machine } = figures.time;
  const longest = most(rows.map((row) => row.seconds));
  const seconds = (row) => row.seconds || null;
  const rate = (figure) => (row) => (row[figure] > 0 && row.seconds > 0 ? row[figure] / row.seconds : null);
  const against = (figure, peak, unit) => ({
    title: "of peak",
    hint: `The machine's measured peak is ${giga(peak)} ${unit}.`,
    value: peak ? rate(figure) : () => null,
    show: (value) => percent(value / peak),
    style: "soft",
  });
  return [
    { title: "Time", value: seconds, show: duration },
    { value: seconds, show: (_, row) => stack(passParts(row.pass_seconds), longest) },
    { title: "Share", value: seconds, show: (value) => percent(value / whole) },
    { title: "GFLOP/s", value: rate("flops"), show: giga },
    against("flops", machine.flop_rate, "GFLOP/s"),
    { title: "Bytes", value: (row) => row.bytes || null, show: size, hint: "Read and written in a run." },
    { title: "GB/s", value: rate("bytes"), show: giga },
    against("bytes", machine.byte_rate, "GB/s"),
  ];
}

/** `highlight` is given a test for the steps of the row that is picked, or null. */
function costSection(highlight) {
  const named = (title) => ({ title, value: (row) => row.name, style: "left name" });
  const stepCount = { title: "Steps", value: (row) => row.steps || null, show: count, style: "soft" };
  const ipuCycles = { title: "IPU cycles (estimated)", value: (row) => row.ipu_cycles, show: cycles };
  const stepRow = (step, index) => ({ ...step, index, name: step.origin, pass_seconds: ownPass(step) });
  const views = [
    {
      rows: figures.layers.map((layer, index) => ({ ...layer, index })),
      before: [named("Layer"), stepCount],
      after: estimate ? [ipuCycles] : [],
      owns: (row) => (step) => step.layer === row.index,
    },
    {
      rows: figures.steps.map(stepRow),
      before: [
        { title: "#", value: (row) => row.index, style: "soft" },
        named("Origin"),
        { title: "Ops", value: (row) => row.ops || row.kernel, style: "left short" },
        { title: "Result", value: (row) => row.result, style: "left short mono soft" },
      ],
      after: [],
      owns: (row) => (_, index) => index === row.index,
    },
    {
      rows: kernelRows(),
      before: [named("Kernel"), stepCount],
      after: [],
      owns: (row) => (step) => step.kernel === row.name,
    },
  ];

  let view = views[0];
  const holder = el("div", {});
  const filter = el("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter", oninput: show });
  function show() {
    const wanted = filter.value.toLowerCase();
    const rows = view.rows.filter((row) => `${row.name} ${row.ops ?? ""}`.toLowerCase().includes(wanted));
    const columns = [...view.before, ...(figures.time ? timeColumns(view.rows) : []), ...view.after];
    const sorted = columns.length > view.before.length ? view.before.length : undefined;
    const onPick = highlight && ((row) => highlight(row && view.owns(row)));
    holder.replaceChildren(table(columns, rows, { limit: 10, sorted, onPick }));
    highlight?.(null);
  }
  const tabs = choice(["Layers", "Steps", "Kernels"], (chosen) => {
    view = views[chosen];
    show();
  });

  const passes = passParts(PASSES.map((_, at) => sum(figures.layers.map((layer) => layer.pass_seconds[at]))));
  const key = passes.filter((pass) => pass.value > 0).length > 1 && legend(passes, duration);
  const note = figures.time
    ? "Means of a run. A fused step is charged to its first layer. Data in a cache can move faster than the peak of memory. Click a row to find it in the timeline."
    : "Nothing has run yet, so there are no times.";
  const word = figures.time ? "measured" : "planned";
  return section("costs", "Layers", word, [filter, tabs], holder, key, el("p", "note", note));
}
