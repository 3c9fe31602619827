// A chart of stacked bars. The pointer or the arrow keys pick a bar, and its figures are read out.

import { h, render } from "./dom.js";
import { day, moment, number, short } from "./format.js";

const DAY = 86_400_000;
// A bar can be far narrower than a finger.
const FINGER_PX = 24;

export class Chart {
  #points = [];
  #stepMs = 0;
  // The start of the picked bar, which stays picked as the bars move on.
  #picked = null;

  // Each of `series` has a point's `field`, a `label` and a `colour`, which is a class.
  constructor(figure, title, series) {
    Object.assign(this, { figure, title, series });
    figure.setAttribute("aria-label", `${title} over time. The arrow keys read each bar.`);
    figure.addEventListener("pointermove", (event) => this.#point(event));
    figure.addEventListener("pointerdown", (event) => this.#point(event));
    figure.addEventListener("keydown", (event) => this.#step(event));
    figure.addEventListener("pointerleave", ({ pointerType }) => {
      // A finger leaves as soon as it has tapped.
      if (pointerType === "mouse" && !figure.matches(":focus")) this.#pick(null);
    });
    figure.addEventListener("blur", () => this.#pick(null));
  }

  show({ points, step_ms }) {
    this.#points = points;
    this.#stepMs = step_ms;
    this.#draw();
  }

  #point({ clientX, pointerType }) {
    const { left, width } = this.figure.querySelector("svg").getBoundingClientRect();
    const place = ((clientX - left) / width) * this.#points.length;
    const distance = (point) => (Math.abs(this.#points.indexOf(point) + 0.5 - place) * width) / this.#points.length;
    const near = pointerType === "mouse" ? [] : this.#busy().filter((point) => distance(point) <= FINGER_PX);
    this.#pick(near.toSorted((a, b) => distance(a) - distance(b))[0] ?? this.#points[Math.floor(place)]);
  }

  #busy() {
    return this.#points.filter((point) => this.series.some(({ field }) => point[field]));
  }

  #step(event) {
    const busy = this.#busy();
    const target = {
      ArrowLeft: busy.findLast(({ at }) => at < (this.#picked ?? Infinity)) ?? busy[0],
      ArrowRight: busy.find(({ at }) => at > (this.#picked ?? -Infinity)) ?? busy.at(-1),
      Home: busy[0],
      End: busy.at(-1),
    }[event.key];
    if (!target) return;
    event.preventDefault();
    this.#pick(target);
  }

  #pick(point) {
    if (this.#picked === (point?.at ?? null)) return;
    this.#picked = point?.at ?? null;
    this.#draw();
  }

  #draw() {
    const points = this.#points;
    const stacks = points.map((point) => stack(point, this.series));
    const ticks = scale(stacks.flat().flatMap(({ low, high }) => [low, high]));
    const y = (value) => (100 * (ticks[0] - value)) / (ticks[0] - ticks.at(-1));
    const label = ({ at }) => (this.#stepMs >= DAY ? day(at) : moment(at));
    const picked = points.find(({ at }) => at === this.#picked);
    const unit = { 60_000: "minute", 3_600_000: "hour" }[this.#stepMs] ?? "day";

    const legend = this.series.map(({ field, label, colour }) =>
      h("span", { class: `key ${colour}` }, picked ? `${number(picked[field])} ${label}` : label),
    );
    const lines = ticks.map((tick) =>
      h("line", { class: tick === 0 && "zero", x1: 0, x2: points.length, y1: y(tick), y2: y(tick) }),
    );
    const bars = stacks.map((parts, x) =>
      parts.map(({ low, high, colour }) =>
        h("rect", { class: colour, x: x + 0.12, width: 0.76, y: y(high), height: y(low) - y(high) }),
      ),
    );
    const cursor = h("rect", { class: "cursor", x: points.indexOf(picked), width: picked ? 1 : 0, height: 100 });
    const dates = [points[0], points[points.length >> 1], points.at(-1)];
    render(
      this.figure,
      h("figcaption", {},
        h("h3", {}, `${this.title} per ${unit}`),
        h("p", { "aria-live": picked && "polite" }, h("span", {}, picked && label(picked)), legend),
      ),
      h("div", { class: "axis y", "aria-hidden": true }, ticks.map((tick) => h("span", {}, short(tick)))),
      h("svg", { viewBox: `0 0 ${points.length} 100`, preserveAspectRatio: "none", "aria-hidden": true },
        cursor, lines, bars,
      ),
      h("div", { class: "axis x", "aria-hidden": true }, dates.map((point) => h("span", {}, label(point)))),
    );
  }
}

// Gains pile up from zero and losses hang below it, so that neither hides the other.
function stack(point, series) {
  let [top, bottom] = [0, 0];
  return series
    .filter(({ field }) => point[field] !== 0)
    .map(({ field, colour }) =>
      point[field] > 0
        ? { low: top, high: (top += point[field]), colour }
        : { high: bottom, low: (bottom += point[field]), colour: "loss" },
    );
}

// Round values from the top down, evenly spaced, that take in zero and all of `values`.
function scale(values) {
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const rough = Math.max((high - low) / 4, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= rough);
  const last = Math.floor(low / step);
  const first = Math.max(Math.ceil(high / step), last + 1);
  return Array.from({ length: first - last + 1 }, (_, index) => (first - index) * step);
}
