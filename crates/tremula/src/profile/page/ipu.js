// The IPU estimate: the memory of each IPU, the cycles, and what would help if it does not fit.

const USES = {
  weights: ["weights", "teal"],
  optimizer_state: ["optimizer state", "amber"],
  activations: ["activations and gradients", "blue"],
  stashes: ["pipeline stashes", "violet"],
  temporary: ["temporary", "rose"],
  code: ["code", "grey"],
};
const CYCLE_COLOURS = { compute: "blue", exchange: "teal", sync: "amber", links: "violet", host: "rose" };

const totalCycles = () => sum(Object.values(estimate.cycles));
const fullestIpu = () => estimate.ipus.reduce((a, b) => (b.fullest_tile_bytes > a.fullest_tile_bytes ? b : a));
const fitsIpu = () => fullestIpu().fullest_tile_bytes <= estimate.machine.tile_bytes;
const useParts = (ipu) => ipu.at_peak.map(([use, value]) => ({ name: USES[use]?.[0] ?? use, colour: USES[use]?.[1] ?? "line", value }));

function ipuTable(onPick) {
  const { tiles, tile_bytes: room } = estimate.machine;
  const scale = Math.max(tiles * room, most(estimate.ipus.map((ipu) => sum(ipu.at_peak.map((part) => part[1])))));
  const tile = (ipu) => ipu.fullest_tile_bytes;
  const bar = (_, ipu) => {
    const beyond = el("i", { className: "beyond", title: "more than the IPU has" });
    beyond.style.left = `${(100 * tiles * room) / scale}%`;
    return el("div", "gauge", stack(useParts(ipu), scale), scale > tiles * room && beyond);
  };
  const columns = [
    { title: "IPU", value: (ipu) => estimate.ipus.indexOf(ipu), style: "left" },
    { title: `Held at the peak, of ${size(tiles * room)}`, value: tile, show: bar, style: "left wide" },
    { title: "Always live", value: (ipu) => ipu.always_live_bytes, show: size },
    { title: "Peak", value: (ipu) => ipu.peak_bytes, show: size },
    { title: "Fullest tile", value: tile, show: size },
    { title: `of ${size(room)}`, value: tile, show: (bytes) => el("b", bytes > room ? "bad" : "good", percent(bytes / room)) },
    { title: "Busy cycles", value: (ipu) => sum(Object.values(ipu.cycles)), show: cycles },
  ];
  return table(columns, estimate.ipus, { limit: 16, onPick: estimate.ipus.length > 1 && onPick });
}

function ipuRemedies() {
  const change = (after) => `${after >= totalCycles() ? "+" : "−"}${percent(Math.abs(after / totalCycles() - 1))}`;
  const columns = [
    { title: "Saves on the tile", value: (remedy) => remedy.saved_tile_bytes, show: size },
    { title: "Cycles", value: (remedy) => remedy.cycles, show: change },
  ];
  const remedies = remedyTable(estimate.remedies, columns, (remedy) => remedy.fits);
  return el("div", "columns", el("div", { id: "remedies" }, el("h3", {}, "What would help, found by planning again"), remedies, estimate.advice && el("p", "note", estimate.advice)));
}

function ipuSection() {
  const within = (tools, ...children) => section("ipu", "On an IPU", "estimated", tools, ...children);
  if (!estimate) return within([], el("p", "soft", `There is no estimate: ${figures.ipu.Err}`));
  const { machine, ipus, replicas, off_chip_bytes: offChip } = estimate;
  const largest = el("div", {});
  const list = (ipu) => {
    const shown = ipu ?? fullestIpu();
    largest.replaceChildren(el("h3", {}, `Largest at the peak of IPU ${ipus.indexOf(shown)}`), tensorTable(shown.largest, 5));
  };
  list();

  const kinds = Object.entries(estimate.cycles).map(([name, value]) => ({ name, value, colour: CYCLE_COLOURS[name] ?? "grey" }));
  const run = `${cycles(totalCycles())} cycles a run, or ${duration(totalCycles() / machine.clock_hertz)}`;
  const assumed = `Assumed: ${estimate.assumptions.map((pair) => pair.join(" ")).join(", ")}.`;
  const time = el("div", {}, el("h3", {}, run), stack(kinds), legend(kinds, (value) => percent(value / totalCycles())),
    [...estimate.accuracy.map((accuracy) => accuracy.label), assumed].map((text) => el("p", "note", text)));

  const uses = useParts(ipus[0]).map((part, at) => ({ ...part, value: sum(ipus.map((ipu) => ipu.at_peak[at][1])) }));
  const about = [
    `${ipus.length} × ${machine.name}${replicas > 1 ? ` for each of ${replicas} replicas` : ""}`,
    `${count(machine.tiles)} tiles`,
    `${digits(machine.clock_hertz / 1e9)} GHz`,
    offChip > 0 && `${size(offChip)} off chip`,
  ];
  const tools = el("span", "soft", about.filter(Boolean).join(" · "));
  return within(tools, ipuTable(list), legend(uses, size), !fitsIpu() && ipuRemedies(), el("div", "columns", largest, time));
}
