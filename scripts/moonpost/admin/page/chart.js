// A live line chart of the app's samples. The pointer or the arrow keys read the values at one time.

import { h } from "./dom.js";
import { clock, compact, span } from "./format.js";

const POINTS = 60;
const FRESH_SECONDS = 6;
// Samples come every 10 s at the least. Of those older than an hour, one a minute is kept.
const longestGap = (age) => (age > 3500 ? 150 : 30);

/** Each point is the mean over its stretch of time. It is undefined where a server or every worker was away. */
function points(samples, field, isRate, start, step) {
  const sums = Array.from({ length: POINTS }, () => ({ total: 0, seconds: 0 }));
  samples.forEach((sample, index) => {
    const before = samples[index - 1];
    if (before?.[field] === undefined || sample[field] === undefined) return;
    if (sample.at - before.at > longestGap(samples.at(-1).at - before.at)) return;
    const value = isRate ? Math.max(0, sample[field] - before[field]) / (sample.at - before.at) : sample[field];
    for (let point = Math.max(0, Math.floor((before.at - start) / step)); point < POINTS; point++) {
      const seconds = Math.min(sample.at, start + (point + 1) * step) - Math.max(before.at, start + point * step);
      if (seconds <= 0) break;
      sums[point].total += value * seconds;
      sums[point].seconds += seconds;
    }
  });
  return sums.map(({ total, seconds }) => (seconds ? total / seconds : undefined));
}

function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 1.5, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value) * power;
}

function paths(values, top, tone) {
  const runs = [[]];
  values.forEach((value, x) =>
    value === undefined ? runs.push([]) : runs.at(-1).push([x, (100 - (100 * value) / top).toFixed(1)]),
  );
  const drawn = runs.filter((run) => run.length);
  const line = (run) => `M${run[0]}L${run.join(" ")}`;
  return [
    h(`path.area.${tone}`, { d: drawn.map((run) => `${line(run)}V100H${run[0][0]}Z`).join("") }),
    h(`path.trace.${tone}`, { d: drawn.map(line).join("") }),
  ];
}

/** Series are [field, label, tone]. Gives a function that draws the last `seconds` of some samples. */
export function chart({ title, unit, isRate, series }, redraw) {
  let picked;
  const pick = (point) => {
    picked = point === undefined ? point : Math.max(0, Math.min(POINTS - 1, Math.round(point)));
    redraw();
  };
  const controls = {
    tabindex: 0,
    role: "img",
    onblur: () => pick(),
    onpointerleave: () => pick(),
    onpointermove({ currentTarget, clientX }) {
      const box = currentTarget.getBoundingClientRect();
      pick(((clientX - box.left) / box.width) * (POINTS - 1));
    },
    onkeydown({ key }) {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (by) pick((picked ?? POINTS - 1) + by);
    },
  };
  return (samples, seconds, now) => {
    // Old figures are not passed off as those of now.
    const last = samples.at(-1)?.at > now - FRESH_SECONDS ? samples.at(-1) : undefined;
    const step = seconds / POINTS;
    const start = (Math.ceil((last?.at ?? now) / step) - POINTS) * step;
    const lines = series.map(([field]) => points(samples, field, isRate, start, step));
    const top = ceiling(Math.max(...lines.flat().map((value) => value ?? 0)));
    const value = (index) =>
      compact(
        picked !== undefined ? lines[index][picked] : last && (isRate ? lines[index].at(-1) : last[series[index][0]]),
      );
    const spoken = `${title}, ${unit}: ${series.map(([, label], index) => `${label} ${value(index)}`).join(", ")}`;
    return h(
      "figure.card.chart",
      h("figcaption", h("h2", title), h("span.muted", picked === undefined ? unit : clock(start + picked * step))),
      h(
        "div.legend",
        series.map(([, label, tone], index) => h("div", h("strong", value(index)), h(`span.key.${tone}`, label))),
      ),
      h(
        "div.scale",
        [top, top / 2, 0].map((mark) => h("span", compact(mark))),
      ),
      h(
        "svg",
        { viewBox: `0 0 ${POINTS - 1} 100`, preserveAspectRatio: "none", "aria-label": spoken, ...controls },
        [0, 50, 100].map((y) => h("line", { x2: POINTS - 1, y1: y, y2: y })),
        lines.map((values, index) => paths(values, top, series[index][2])).reverse(),
        picked !== undefined && h("line.picked", { x1: picked, x2: picked, y2: 100 }),
      ),
      h("div.axis", h("span", `${span(seconds)} ago`), h("span", "now")),
    );
  };
}
