// One row of a comparison, from both sides. `compare/rows.rs` writes what is read here.

const SIDES = ["Target", "Golden"];
const ORIGINS = {
  introduced: ["✖", "bad", "Neither the error that came in nor rounding explains it"],
  inherited: ["▲", "warn", "An error that was introduced earlier explains it"],
  rounding: ["✓", "good", "Rounding explains it"],
  identical: ["✓", "good", "Both runs have the same bits"],
};
const originOf = (row) => ORIGINS[row.origin] ?? ["?", "warn", "Nothing is known of its error"];

function rowsOf({ rows, texts, stacks, pictures }) {
  const drawn = new Map(pictures);
  const side = ([name, datum, stack, statistics, nan, inf]) => ({
    name: texts[name],
    datum: texts[datum],
    stack: stacks[stack],
    statistics,
    nan,
    inf,
    texts,
  });
  return rows.map(([position, module, madeIn, phase, origin, isResult, errors, given]) => {
    const [error, roundoff, allowed] = (errors ?? []).map(parsed),
      sides = given.map((one) => one && side(one));
    const words = { module: texts[module], madeIn: texts[madeIn], phase: texts[phase], origin: texts[origin] };
    const name = (sides[0] ?? sides[1]).name;
    return { position, name, ...words, isResult, error, roundoff, allowed, sides, picture: drawn.get(position) };
  });
}

function rowDetail(row, hasPictures) {
  const [sign, tone, meaning] = originOf(row),
    [target, golden] = row.sides;
  const cells = (side) =>
    side?.statistics
      ? [side.datum, ...side.statistics.map((value) => number(value, 5)), whole(side.nan), whole(side.inf)]
      : [side?.datum ?? "absent", ...Array(6).fill("")];
  const stack = (side, index) => {
    const frames = (side?.stack ?? []).map((frame) => side.texts[frame].split("\n"));
    const lines = frames.map(([source, ...code]) => sourceLine({ source, code: code.join("\n") }));
    const rest = lines.length > 1 && element("details", {}, element("summary", {}, "Called from"), lines.slice(1));
    return element("div", {}, element("h3", {}, `${SIDES[index]} stack`), lines[0] ?? hint("Not recorded"), rest);
  };
  const bounds = () => `; ${percent(row.allowed)} is allowed, and one round-off is ${percent(row.roundoff)}`;
  return [
    element("h3", {}, code(row.name)),
    target && golden && target.name !== golden.name && hint("In the golden run: ", code(golden.name)),
    element(
      "p",
      {},
      element("span", { class: tone }, `${sign} ${row.origin}. `),
      row.error !== undefined && `The error is ${percent(row.error)}${bounds()}. `,
      sentence(meaning),
    ),
    table(
      ["", "Value", "Max", "Min", "Mean", "L2 norm", "NaN", "Inf"],
      row.sides.map((side, index) => [SIDES[index], ...cells(side)]),
    ),
    row.picture && element("div", { class: "halves" }, histograms(row.picture), errorMap(row.picture)),
    !row.picture &&
      row.error > 0 &&
      target.statistics &&
      hint(
        hasPictures
          ? "Histograms and a map of the error are in this page only for the rows marked ▦."
          : 'Histograms and a map of the error need both runs\' tensors: record with task "tensor", or a tensor_list.',
      ),
    element("div", { class: "halves" }, row.sides.map(stack)),
  ];
}

function histograms({ range, histograms: counts }) {
  const [low, high] = range.map(parsed),
    middle = (bin) => low + ((bin + 0.5) * (high - low)) / counts[0].length;
  const scale = logScale(counts.flat(), number);
  const settings = () => ({
    grid: { left: 60, right: 16, top: 28, bottom: 40 },
    legend: { data: sideKeys() },
    tooltip: tooltip(
      ([{ dataIndex: bin }]) => [
        `around ${number(middle(bin), 3)}`,
        ...counts.map((side, index) => `${SIDES[index]}: ${whole(side[bin])}`),
      ],
      "axis",
    ),
    xAxis: { type: "category", data: counts[0].map((_, bin) => number(middle(bin), 2)), ...named("value") },
    yAxis: scale.axis,
    series: counts.map((side, index) => ({ ...sideLine(index), step: "middle", data: side.map(scale.place) })),
  });
  return element("div", {}, element("h3", {}, "Elements by value"), chart("Histograms of both sides", 230, settings));
}

/** The target is a solid line, and the golden run a dashed one. */
function sideLine(index) {
  const color = colour(SIDES[index].toLowerCase());
  return { type: "line", name: SIDES[index], symbol: "none", color, lineStyle: { type: ["solid", "dashed"][index] } };
}

/** Without dots, which would hide the dashes. */
const sideKeys = () => SIDES.map((name) => ({ name, itemStyle: { opacity: 0 } }));

function errorMap({ size, cell, cells, largest }) {
  const [rows, columns] = [0, 1].map((axis) => Math.ceil(size[axis] / cell[axis]));
  const starts = (count, axis) => Array.from({ length: count }, (_, index) => index * cell[axis]);
  const span = (index, axis) => spanOf([index * cell[axis], Math.min((index + 1) * cell[axis], size[axis]) - 1]);
  const data = [...cells].map((letter, at) => [at % columns, Math.floor(at / columns), letter.charCodeAt(0) - 97]);
  const amount = (level) => (level < 0 ? "NaN or Inf on one side" : `up to ${number((level / 25) * largest, 2)}`);
  const place = ([x, y]) => `token ${span(y, 0)}, channel ${span(x, 1)}`;
  const settings = () => ({
    grid: { left: 56, right: 64, top: 10, bottom: 40 },
    tooltip: tooltip(({ value }) => [place(value), amount(value[2])]),
    xAxis: { type: "category", data: starts(columns, 1), ...named("channel (the last axis)") },
    yAxis: { type: "category", data: starts(rows, 0), inverse: true, ...named("token (the other axes)"), nameGap: 40 },
    visualMap: heatKey(0, 25, [number(largest, 2), "0"]),
    series: [
      { type: "heatmap", progressive: 0, data: data.filter(([, , level]) => level >= 0) },
      { type: "scatter", symbol: CROSS, symbolSize: 7, color: colour("bad"), data: data.filter((one) => one[2] < 0) },
    ],
  });
  const worst = greatest(data, ([, , level]) => (level < 0 ? Infinity : level));
  const title = element("h3", {}, `Absolute error, largest at ${place(worst)}`);
  return element("div", {}, title, chart("Where in the tensor the error sits", 230, settings));
}

const spanOf = ([first, last]) => (first === last ? `${first}` : `${first}-${last}`);
