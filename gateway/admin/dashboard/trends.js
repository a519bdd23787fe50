// The charts: traffic over time, and one route's latency against its targets.

import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { SHEDS, duration, rate, words } from "./format.js";

// Rates are averaged over at least three points, and over more as the range grows.
const LEAST_SMOOTHING_POINTS = 3;
const RANGE_PER_SMOOTHING_POINT_S = 120;
const SHORTEST_SPAN_S = 30; // a young history fills the chart, rather than its right edge

const LOAD_LINES = [
  { label: "offered", colour: "text", dash: "dashed", width: 1.5, of: (t) => t.offered },
  { label: "goodput", colour: "accent", dash: "solid", width: 2, filled: true, of: (t) => t.in_target },
  {
    label: "missed target", colour: "critical", dash: "dotted", width: 2, optional: true,
    of: (t) => t.completed - t.in_target,
  },
];
const SHED_STYLES = [["amber", "solid"], ["violet", "dashed"], ["accent", "mixed"], ["muted", "dotted"]];
const SHED_LINES = [
  ...SHEDS.map((outcome, index) => {
    const [colour, dash] = SHED_STYLES[index];
    const of = (traffic) => traffic.outcomes[outcome] ?? 0;
    return { label: words(outcome), colour, dash, width: 2, filled: true, optional: true, of };
  }),
  { label: "failed", colour: "critical", dash: "dotted", width: 3, optional: true, of: (t) => t.failed },
];
const LATENCY_LINES = [
  { label: "p50", colour: "muted", dash: "solid", width: 1 },
  { label: "p90", colour: "accent", dash: "solid", width: 2.5 },
  { label: "p99", colour: "violet", dash: "dotted", width: 1.5 },
  { label: "target", colour: "critical", dash: "dashed", width: 1.5, optional: true },
];
const LATENCIES = [
  { id: "ttft-chart", title: "TTFT", field: "ttft_s" },
  { id: "tpot-chart", title: "TPOT", field: "tpot_s" },
  { id: "itl-chart", title: "ITL", field: "itl_s" },
];

export class Trends {
  constructor() {
    this.load = new Chart(byId("load-chart"), LOAD_LINES, rate, 1);
    this.sheds = new Chart(byId("shed-chart"), SHED_LINES, rate, 1);
    this.latencies = LATENCIES.map(({ id }) => new Chart(byId(id), LATENCY_LINES, duration, 0.01));
  }

  show(history, rangeS, route, nowS) {
    const end = history.at(-1)?.time ?? nowS;
    const knownS = end - (history[0]?.time ?? end);
    const span = [end - Math.min(rangeS, Math.max(knownS, SHORTEST_SPAN_S)), end];
    const points = history.filter((point) => point.time >= span[0]);
    const times = points.map((point) => point.time);
    const smoothing = Math.max(LEAST_SMOOTHING_POINTS, rangeS / RANGE_PER_SMOOTHING_POINT_S);
    const ratesOf = (line) => rates(points, line, smoothing);

    const load = LOAD_LINES.map(ratesOf);
    const isIdle = !load.flat().some(Boolean);
    this.load.show("Offered and goodput", times, load, span, isIdle ? "No requests" : null);
    const sheds = SHED_LINES.map(ratesOf);
    const isCalm = !sheds.flat().some(Boolean);
    this.sheds.show("Shed, by reason", times, sheds, span, isCalm ? "Nothing was shed" : null);

    LATENCIES.forEach(({ title, field }, index) => {
      const samples = points.map((point) => point.routes[route.name]?.[field]);
      const columns = [0, 1, 2].map((rank) => samples.map((sample) => sample?.[rank] ?? null));
      columns.push(points.map(() => route.slo[field]));
      const emptyText = samples.some(Boolean) ? null : "No streamed answers";
      this.latencies[index].show(`${title} · ${route.name}`, times, columns, span, emptyText);
    });
  }
}

// A line that is optional is not drawn at all while it would only lie on the axis.
function rates(points, line, smoothing) {
  const sum = (some, of) => some.reduce((total, point) => total + of(point), 0);
  const values = points.map((_, index) => {
    const recent = points.slice(Math.max(0, index + 1 - smoothing), index + 1);
    return sum(recent, (point) => line.of(point.traffic)) / sum(recent, (point) => point.seconds);
  });
  return line.optional && !values.some(Boolean) ? values.map(() => null) : values;
}
