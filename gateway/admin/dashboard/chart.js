// A time chart on uPlot, with a legend that gives the latest values, or those under the pointer.

import { h, render } from "./dom.js";
import { clock } from "./format.js";

const HEIGHT_PX = 150;
// Lines differ in pattern as well as in colour. The style sheet has the same ones, for legends.
const DASHES = { solid: [], dashed: [7, 4], dotted: [2, 3], mixed: [9, 3, 2, 3] };

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

export class Chart {
  // Each of `lines` is {label, colour, dash, width, filled}. `format` turns a value into text.
  constructor(figure, lines, format, leastTop) {
    this.lines = lines;
    this.format = format;
    this.title = h("h3");
    this.legend = h("ul.legend");
    this.empty = h("p.nothing");
    const frame = h("div.plot", { "aria-hidden": "true" }, this.empty);
    figure.append(h("figcaption", this.title, this.legend), frame);
    this.plot = new uPlot(this.options(leastTop), [[], ...lines.map(() => [])], frame);
    new ResizeObserver(([entry]) => {
      const width = Math.floor(entry.contentRect.width);
      if (width) this.plot.setSize({ width, height: HEIGHT_PX });
    }).observe(frame);
  }

  // `columns` has the values of each line at `times`; `span` is the [first, last] time to show.
  show(title, times, columns, span, emptyText) {
    this.title.textContent = title;
    this.empty.textContent = emptyText ?? "";
    this.plot.batch(() => {
      this.plot.setData([times, ...columns]);
      this.plot.setScale("x", { min: span[0], max: span[1] });
    });
    this.showValues();
  }

  showValues() {
    const [times, ...columns] = this.plot.data;
    const index = this.plot.cursor.idx ?? times.length - 1;
    const items = this.lines.map((line, number) => {
      const values = columns[number];
      if (line.optional && !values.some(Boolean)) return null;
      return h("li", { "data-key": line.label },
        h(`i.line.${line.dash}`, { style: `color: var(--${line.colour}); --width: ${line.width}px` }),
        `${line.label} `,
        h("b", this.format(values[index])),
      );
    });
    const isPointing = this.plot.cursor.idx != null && times.length > 0;
    this.title.dataset.at = isPointing ? clock(times[index] * 1000) : "";
    render(this.legend, items);
  }

  options(leastTop) {
    const axis = {
      stroke: () => colour("muted"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      ticks: { show: false },
      grid: { stroke: () => colour("grid"), width: 1 },
    };
    const timeLabels = (plot, splits) => {
      const isWholeMinutes = splits.every((time) => time % 60 === 0);
      return splits.map((time) => clock(time * 1000).slice(0, isWholeMinutes ? 5 : 8));
    };
    return {
      width: 300,
      height: HEIGHT_PX,
      padding: [8, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { size: 6 }, sync: { key: "weir" } },
      scales: { y: { range: (plot, least, most) => [0, Math.max(most ?? 0, leastTop) * 1.1] } },
      axes: [
        { ...axis, size: 22, space: 80, grid: { show: false }, values: timeLabels },
        { ...axis, size: 52, space: 28, values: (plot, splits) => splits.map(this.format) },
      ],
      series: [{}, ...this.lines.map(seriesFor)],
      hooks: { setCursor: [() => this.plot && this.showValues()] },
    };
  }
}

function seriesFor(line) {
  return {
    stroke: () => colour(line.colour),
    fill: line.filled ? () => `${colour(line.colour)}24` : undefined,
    width: line.width,
    dash: DASHES[line.dash].map((length) => length * devicePixelRatio),
    points: { show: false },
  };
}
