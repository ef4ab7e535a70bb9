// The timeline: a row for each thread, and one for each pipeline stage of each replica.

const FAMILIES = [
  { name: "products and convolutions", colour: "blue", test: /MatMul|Conv|Winograd|Depthwise|Product/ },
  { name: "attention", colour: "violet", test: /Attention/ },
  { name: "norms and reductions", colour: "amber", test: /Norm|Softmax|Reduce|Pool|CumSum|TopK/ },
  { name: "elementwise", colour: "teal", test: /Map|Random|Trap/ },
  { name: "copies and indexing", colour: "grey", test: /^[A-Z]/ },
  { name: "transfers and collectives", colour: "rose", test: /./ },
];

/** The ways to colour steps: their classes, and the class of a step. */
const COLOURINGS = [
  [FAMILIES, (step) => FAMILIES.findIndex((family) => family.test.test(step.kernel))],
  [PASSES.map((name, at) => ({ name, colour: PASS_COLOURS[at] })), (step) => PASSES.indexOf(step.pass)],
];

/** Each track is {label, height, spans}, and each span has a start, an end, and a row or a stage. */
function timelineTracks({ steps, stages }, threadCount) {
  const height = Math.max(5, Math.min(30, Math.floor(240 / threadCount)));
  const threads = Array.from({ length: threadCount }, (_, at) => ({ label: `thread ${at}`, height, spans: [] }));
  for (const [start, end, row, thread, replica] of steps) threads[thread].spans.push({ start, end, row, replica });
  const [lanes, hasReplicas] = [new Map(), stages.some((stage) => stage.replica > 0)];
  for (const stage of stages.filter((stage) => stage.lane !== null)) {
    const key = stage.replica * 65536 + stage.lane;
    const label = `${hasReplicas ? `replica ${stage.replica}, ` : ""}stage ${stage.lane}`;
    if (!lanes.has(key)) lanes.set(key, { label, height: 20, spans: [] });
    lanes.get(key).spans.push({ start: stage.start, end: stage.end, stage });
  }
  const tracks = [...threads, ...[...lanes].sort((a, b) => a[0] - b[0]).map(([, lane]) => lane)];
  let top = 0;
  tracks.forEach((track, at) => {
    track.top = top + (at === threads.length ? 10 : 0);
    top = track.top + track.height + (track.height > 10 ? 4 : 1);
  });
  return [tracks, top, hasReplicas ? 112 : 62];
}

function describeSpan({ start, end, row, replica, stage }) {
  const when = `${duration((end - start) / 1e9)}, from ${duration(start / 1e9)}`;
  if (stage) return [`${stage.name}, micro-batch ${stage.micro_batch}`, when];
  const step = figures.steps[row];
  const what = [step.kernel, step.result, step.pass, replica > 0 && `replica ${replica}`];
  const rate = step.flops > 0 && `${giga(step.flops / step.seconds)} GFLOP/s in the mean run`;
  return [opsOf(step), step.origin, what.filter(Boolean).join(" · "), when, rate];
}

/** The section, whose `highlight(test)` dims the steps that fail the test. */
function timelineSection() {
  const { timeline, time, steps } = figures;
  const [tracks, bottom, left] = timelineTracks(timeline, time.machine.threads);
  const whole = [0, Math.max(timeline.end, 1)];
  let [view, drag, colours, isLit] = [whole, null, [], null];
  const plotWidth = () => canvas.clientWidth - left;
  const momentAt = (x) => view[0] + ((x - left) / plotWidth()) * (view[1] - view[0]);

  // Each column of pixels takes the colour that fills the most of it, so a crowd of steps is quick
  // to draw and does not turn pale.
  function drawSteps(pen, colour, { spans, top, height }, width) {
    const columns = Math.ceil(width * devicePixelRatio);
    const [scale, cover] = [columns / (view[1] - view[0]), new Map()];
    const marks = [];
    for (const { start, end, row } of spans) {
      if (end < view[0] || start > view[1]) continue;
      const [from, to] = [Math.max((start - view[0]) * scale, 0), Math.min((end - view[0]) * scale, columns)];
      const shade = !isLit || isLit(steps[row], row) ? colours[row] : "line";
      if (!cover.has(shade)) cover.set(shade, new Float32Array(columns));
      const weight = isLit && shade !== "line" ? 1000 : 1;
      const filled = cover.get(shade);
      for (let x = Math.floor(from); x < to; x++) filled[x] += weight * (Math.min(to, x + 1) - Math.max(from, x));
      if (to - from > 5 * devicePixelRatio) marks.push([from / devicePixelRatio, to / devicePixelRatio, steps[row]]);
    }
    const shades = [...cover];
    for (let x = 0; x < columns; x++) {
      const [shade, filled] = shades.reduce((a, b) => (b[1][x] > a[1][x] ? b : a), shades[0] ?? []);
      if (!filled || sum(shades.map(([, each]) => each[x])) < 0.3) continue;
      pen.fillStyle = colour(shade);
      pen.fillRect(left + x / devicePixelRatio, top, 1 / devicePixelRatio, height);
    }
    for (const [from, to, step] of marks) mark(pen, colour, [from, to, top, height], opsOf(step));
  }

  // Sets a box off from the next, and names it if there is room.
  function mark(pen, colour, [from, to, top, height], name) {
    Object.assign(pen, { fillStyle: colour("card"), globalAlpha: 0.55 });
    pen.fillRect(left + Math.round(to) - 1, top, 1, height);
    Object.assign(pen, { fillStyle: "#fff", globalAlpha: 1, textAlign: "center" });
    if (height > 12 && to - from > 12 && pen.measureText(name).width < to - from - 6) {
      pen.fillText(name, left + (from + to) / 2, top + height / 2 + 1);
    }
  }

  function drawStages(pen, colour, { spans, top, height }, width) {
    const place = (moment) => Math.min(Math.max((moment - view[0]) / (view[1] - view[0]), 0), 1) * width;
    for (const { start, end, stage } of spans) {
      const [from, to] = [place(start), place(end)];
      pen.fillStyle = colour(stage.name.endsWith("backward") ? "teal" : "blue");
      pen.fillRect(left + from, top, to - from, height);
      if (to - from > 5) mark(pen, colour, [from, to, top, height], `${stage.micro_batch}`);
    }
  }

  const canvas = chart("Timeline of threads and pipeline stages", bottom + 20, (pen, width, colour) => {
    tracks.forEach((track, at) => {
      Object.assign(pen, { fillStyle: colour("soft"), textAlign: "left" });
      if (track.height > 10 || at % 4 === 0) pen.fillText(track.label, 0, track.top + track.height / 2 + 1);
      pen.fillStyle = colour("well");
      pen.fillRect(left, track.top, width - left, track.height);
      (at < time.machine.threads ? drawSteps : drawStages)(pen, colour, track, width - left);
    });
    drawAxis(pen, colour, [left, width, bottom - 1], view, true);
    if (!drag) return;
    Object.assign(pen, { fillStyle: colour("ink"), globalAlpha: 0.2 });
    pen.fillRect(drag[0], 0, drag[1] - drag[0], bottom - 4);
  });

  const reset = el("button", { hidden: true, onclick: () => zoom(whole) }, "Show all");
  function zoom([start, end]) {
    const width = Math.min(Math.max(end - start, 100), whole[1]);
    start = Math.min(Math.max(start, 0), whole[1] - width);
    view = [start, start + width];
    reset.hidden = width === whole[1];
    canvas.redraw();
  }

  function spanAt({ offsetX, offsetY }) {
    const track = tracks.find(({ top, height }) => offsetY >= top && offsetY <= top + height);
    const [moment, reach] = [momentAt(offsetX), momentAt(offsetX + 1) - momentAt(offsetX)];
    const within = (margin) => track.spans.find((x) => x.start - margin <= moment && moment <= x.end + margin);
    return offsetX >= left && track && (within(0) ?? within(reach));
  }

  canvas.onpointerdown = (event) => {
    drag = [Math.max(event.offsetX, left), Math.max(event.offsetX, left)];
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const span = !drag && spanAt(event);
    showTip(event, span && describeSpan(span));
    if (!drag) return;
    drag[1] = Math.min(Math.max(event.offsetX, left), canvas.clientWidth);
    canvas.redraw();
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    const range = drag && Math.abs(drag[1] - drag[0]) > 3 && drag.map(momentAt).sort((a, b) => a - b);
    drag = null;
    zoom(range || view);
  };
  canvas.ondblclick = () => zoom(whole);
  canvas.onwheel = (event) => {
    const [at, factor] = [momentAt(event.offsetX), Math.exp(event.deltaY / 200)];
    const shift = momentAt(left + (event.shiftKey ? event.deltaX + event.deltaY : event.deltaX)) - view[0];
    if (!event.ctrlKey && !shift) return;
    event.preventDefault();
    zoom(view.map((edge) => (event.ctrlKey ? at + (edge - at) * factor : edge + shift)));
  };

  const key = el("div", {});
  const colouring = choice(["By kernel", "By pass"], (chosen) => {
    const [classes, classOf] = COLOURINGS[chosen];
    const parts = classes.map((each) => ({ ...each, value: 0 }));
    colours = steps.map((step) => {
      const part = parts[classOf(step)];
      part.value += step.seconds;
      return part.colour;
    });
    parts.push({ name: "idle", colour: "line", value: time.idle_seconds });
    const between = time.seconds - time.steps.seconds - time.idle_seconds;
    if (between > time.seconds / 100) parts.push({ name: "outside steps", colour: "well", value: between });
    key.replaceChildren(legend(parts, (seconds) => percent(seconds / time.seconds)));
    canvas.redraw();
  });

  const extent = timeline.is_cut ? `The first ${duration(timeline.end / 1e9)} of the fastest run` : "The fastest run";
  const stageNote = timeline.stages.length ? " A stage shows its micro-batches, in green if it only goes backward." : "";
  const note = el("p", "note", `${extent}. Drag to zoom, and double-click to zoom out.${stageNote}`);
  const tools = [reset, steps.some((step) => step.pass !== "forward") && colouring];
  const highlight = (test) => {
    isLit = test;
    canvas.redraw();
  };
  return Object.assign(section("timeline", "Timeline", "measured", tools, canvas, key, note), { highlight });
}
