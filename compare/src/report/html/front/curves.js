// The page of `curves`.

function curvesPage(data) {
  const { metrics, axis, tolerance } = data,
    shown = element("section", {});
  const state = (metric) => {
    if (!metric.compared_steps) return "? not compared";
    if (!metric.judged) return "· not judged";
    return metric.parts ? `✖ parts at ${metric.parts.step}` : "✓ agrees";
  };
  const list = element(
    "select",
    { size: 26, "aria-label": "Metrics", onchange: () => show(metrics[list.value]) },
    options(metrics.map((metric) => `${state(metric)}: ${metric.name}`)),
  );
  const show = (metric) => fill(shown, metricView(metric, axis, tolerance.relative));
  list.selectedIndex = 0;
  if (metrics.length) show(metrics[0]);
  const held = metrics.length < data.metric_count ? `${metrics.length} of ${whole(data.metric_count)} metrics. ` : "";
  return [
    ["target ", code(data.logs[0]), " against golden ", code(data.logs[1])],
    curvesVerdict(data),
    metrics.length > 0 && element("div", { class: "split" }, section("Metrics", list), shown),
    section(
      "What was not compared",
      bullets(data.gaps) || element("p", {}, "Nothing is missing from the judged metrics."),
      titled("Notes", data.notes),
      hint(held && `This page holds ${held}`, "Every row is in ", code(data.csv)),
    ),
  ];
}

const pairWords = (pair, axis) =>
  pair &&
  `${axis} ${pair.step}: ${number(pair.target, 6)} against ${number(pair.golden, 6)}` +
    (Number.isFinite(pair.relative) ? `, off by ${percent(pair.relative)}` : "");

function curvesVerdict({ verdict: kind, metrics: [first], axis, tolerance, gaps }) {
  const limit = percent(tolerance.relative);
  if (kind === "identical") return verdict("good", "The curves are identical, as far as the logs print them.");
  if (kind === "within_tolerance") return verdict("good", `The curves stay within ${limit}.`);
  if (kind === "undetermined") {
    return verdict("warn", "Nothing that both logs hold parts, but data is missing.", bullets(gaps.slice(0, 5)));
  }
  const start = (first.first_difference ?? first.parts).step;
  const earlier = start < first.parts.step && ` Try ${axis} ${start} too, where it first differs.`;
  return verdict(
    "bad",
    `The curves part at ${axis} ${first.parts.step}, by more than ${limit}.`,
    facts(
      ["First", code(first.name), ` at ${pairWords(first.parts, axis)}`],
      ["Try next", "Record both runs up to there with tensortap dump, and run tensortap compare.", earlier],
    ),
  );
}

function metricView(metric, axis, tolerance) {
  const lines = [metric.target, metric.golden, metric.difference].map((points) => new Map(points));
  const steps = lines.flatMap((line) => [...line.keys()]);
  const [min, max] = [greatest(steps, (step) => -step), greatest(steps, (step) => step)];
  const finite = (points) => points.map(([step, value]) => [step, typeof value === "string" ? null : value]);
  const broken = [metric.target, metric.golden].flat().filter(([, value]) => typeof value === "string");
  const parting = (text) => metric.parts && metric.judged && [{ xAxis: metric.parts.step }, text, "bad"];
  const xAxis = { type: "value", min, max, minInterval: 1, splitLine: { show: false } };
  const dots = (points) => (points.length < 40 ? { symbol: "circle", symbolSize: 5 } : { symbol: "none" });
  const reach = 1.2 * tolerance;
  const settings = () => ({
    grid: [
      { left: 70, right: 40, top: 48, height: 200 },
      { left: 70, right: 40, top: 304, bottom: 60 },
    ],
    legend: { right: 0, data: [...sideKeys(), ...(broken.length ? ["NaN or Inf"] : [])] },
    dataZoom: zoom([0, 1]),
    axisPointer: { link: [{ xAxisIndex: "all" }] },
    tooltip: tooltip(
      ([{ axisValue: step }]) => [
        `${axis} ${step}`,
        ...SIDES.map((side, at) => lines[at].has(step) && `${side}: ${number(lines[at].get(step), 6)}`),
        lines[2].has(step) && `Difference: ${percent(lines[2].get(step))}`,
      ],
      "axis",
    ),
    xAxis: [xAxis, { ...xAxis, gridIndex: 1, ...named(axis) }],
    yAxis: [
      { type: "value", scale: true, axisLabel: { formatter: (value) => number(value, 6) } },
      {
        type: "value",
        gridIndex: 1,
        splitNumber: 3,
        axisLabel: { formatter: percent },
        name: `Target - golden, as a share of golden. The band is ±${percent(tolerance)}`,
        nameTextStyle: { align: "left" },
      },
      { type: "value", show: false, min: 0, max: 1 },
    ],
    series: [
      ...[metric.target, metric.golden].map((points, at) => ({
        ...sideLine(at),
        ...dots(points),
        data: finite(points),
      })),
      {
        type: "scatter",
        name: "NaN or Inf",
        yAxisIndex: 2,
        symbol: CROSS,
        color: colour("bad"),
        clip: false,
        data: broken.map(([step]) => [step, 1]),
        markLine: rules(parting(`parts at ${metric.parts?.step}`)),
      },
      {
        type: "line",
        xAxisIndex: 1,
        yAxisIndex: 1,
        color: colour("ink"),
        lineStyle: { width: 1.5 },
        ...dots(metric.difference),
        data: finite(metric.difference),
        markLine: rules(parting("")),
        markArea: {
          silent: true,
          itemStyle: { color: colour("band") },
          data: [[{ yAxis: -tolerance }, { yAxis: tolerance }]],
        },
      },
      // Unseen, but they keep the whole band within the axis.
      {
        type: "scatter",
        xAxisIndex: 1,
        yAxisIndex: 1,
        symbol: "none",
        data: [
          [min, -reach],
          [min, reach],
        ],
      },
    ],
  });
  return [
    element("h2", {}, metric.name),
    chart("Both runs, and their difference", 480, settings),
    facts(
      ["First differs", pairWords(metric.first_difference, axis)],
      ["Parts", metric.judged && pairWords(metric.parts, axis)],
      ["Worst", pairWords(metric.largest_difference, axis)],
    ),
    metric.is_thinned && hint("The lines hold the lowest and highest point of each stretch. The CSV has every point."),
  ];
}
