// ECharts in the page's colours. A chart is a function that gives its options, so that it can be drawn again.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const charts = new Map();
const CROSS = "path://M0 2L2 0L5 3L8 0L10 2L7 5L10 8L8 10L5 7L2 10L0 8L3 5Z";

/** Drawn once it is in the page and has a width. `label` says what it shows to those who cannot see it. */
function chart(label, height, settings, onClick) {
  const box = element("div", { class: "chart", role: "img", "aria-label": label });
  box.style.height = `${height}px`;
  charts.set(box, { settings, onClick });
  sizes.observe(box);
  return box;
}

const sizes = new ResizeObserver((changes) => {
  for (const { target: box } of changes) {
    const drawn = echarts.getInstanceByDom(box);
    if (!box.isConnected) {
      drawn?.dispose();
      sizes.unobserve(box);
      charts.delete(box);
    } else if (drawn) drawn.resize();
    else if (box.clientWidth) draw(box);
  }
});

function draw(box) {
  const { settings, onClick } = charts.get(box);
  const [ink, faint, line] = ["ink", "faint", "line"].map(colour);
  const axis = {
    axisLine: { onZero: false, lineStyle: { color: line } },
    axisLabel: { color: faint, hideOverlap: true },
    splitLine: { lineStyle: { color: line, opacity: 0.5 } },
    nameTextStyle: { color: faint },
  };
  echarts.dispose(box);
  const drawn = echarts.init(box, {
    textStyle: { fontFamily: "system-ui, sans-serif" },
    valueAxis: axis,
    categoryAxis: axis,
    legend: { top: 0, textStyle: { color: ink }, inactiveColor: line },
    tooltip: { confine: true, backgroundColor: colour("card"), borderColor: line, textStyle: { color: ink } },
  });
  drawn.setOption({ animation: false, ...settings() });
  if (onClick) drawn.on("click", onClick);
}

function redrawCharts() {
  for (const box of charts.keys()) if (box.isConnected && box.clientWidth) draw(box);
}

/** ECharts would take a string for markup, so it gets an element. */
function tooltip(lines, trigger = "item") {
  return { trigger, formatter: (at) => element("div", { class: "tip" }, lines(at).filter(Boolean).join("\n")) };
}

const named = (name) => ({ name, nameLocation: "middle", nameGap: 24 });

/** A log axis that also has a place for zero, at its foot, and for NaN and Inf, at its head. */
function logScale(values, label, maxDecades = 14) {
  const powers = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  const top = Math.ceil(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0) + 0.01);
  const bottom = Math.max(Math.floor(powers.reduce((a, b) => Math.min(a, b), top - 1)), top - maxDecades);
  const interval = Math.ceil((top - bottom) / 8);
  const high = bottom + interval * Math.ceil((top - bottom) / interval);
  const hasFoot = values.some((value) => value < 10 ** bottom),
    hasHead = values.some((value) => !(value < Infinity));
  const [min, max] = [bottom - interval * hasFoot, high + interval * hasHead];
  const foot = powers.some((power) => power < bottom) ? "less" : "0";
  const formatter = (power) => (power < bottom ? foot : power > high ? "NaN, Inf" : label(10 ** power));
  return {
    axis: { type: "value", min, max, interval, axisLabel: { formatter } },
    place: (value) => (value < 10 ** bottom ? min : value < Infinity ? Math.log10(value) : max),
  };
}

/** A slider under the plot. The wheel is left to scroll the page. */
function zoom(xAxisIndex = 0) {
  const look = { height: 14, bottom: 4, showDetail: false, showDataShadow: false, brushSelect: false };
  return { type: "slider", xAxisIndex, filterMode: "none", borderColor: colour("line"), ...look };
}

/** Labelled lines across a plot, each `[{xAxis} or {yAxis}, text, colour]`. */
function rules(...lines) {
  const rule = ([place, text, tone, position = "end"]) => ({
    ...place,
    lineStyle: { color: colour(tone), type: "dashed" },
    label: { formatter: () => text, color: colour(tone), position, fontWeight: "bold" },
  });
  return { silent: true, symbol: "none", data: lines.filter(Boolean).map(rule) };
}

/** The colours of a heat map, with their key on its right. */
function heatKey(min, max, text) {
  const look = { right: 0, top: "middle", itemWidth: 10, itemHeight: 60, textStyle: { color: colour("faint") } };
  return { min, max, text, dimension: 2, seriesIndex: 0, inRange: { color: [colour("cold"), colour("hot")] }, ...look };
}
