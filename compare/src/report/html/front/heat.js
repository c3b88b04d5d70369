// Steps by ranks. `compare/heat.rs` writes what is read here.

const UNIT_STATES = {
  introduced: ["✖", "an error is introduced"],
  introduced_later: ["✖", "an error arrives, and another is introduced"],
  received: ["↓", "an error arrives from another rank"],
  inherited: ["▲", "inherits an earlier error"],
  not_compared: ["?", "not compared"],
  rounding: ["·", "rounding"],
  identical: ["=", "identical"],
};

function heatMap({ heat: { steps, ranks, cells }, units }, show) {
  const scale = logScale(
      cells.map((cell) => parsed(cell[3])),
      percent,
      8,
    ),
    { min, max, axisLabel } = scale.axis;
  const holds = ([first, last], value) => first <= value && value <= last;
  const unitAt = ([step, rank]) =>
    units.findIndex((one) => holds(steps[step], one.step) && holds(ranks[rank], one.rank));
  const datum = (cell) => ({
    value: [cell[1], cell[0], scale.place(parsed(cell[3]))],
    itemStyle: { borderColor: colour("card"), borderWidth: 2 },
    label: { fontWeight: unitAt(cell) < 0 ? "normal" : "bold" },
  });
  const words = ({ dataIndex }) => {
    const [, , state, error] = cells[dataIndex],
      hasRoom = ranks.length <= 12 && error !== 0;
    return `${UNIT_STATES[state][0]}${hasRoom ? ` ${percent(error)}` : ""}`;
  };
  const settings = () => ({
    grid: { left: 80, right: 90, top: 6, bottom: 40 },
    tooltip: tooltip(({ dataIndex }) => {
      const [step, rank, state, error] = cells[dataIndex];
      return [
        `step ${spanOf(steps[step])}, rank ${spanOf(ranks[rank])}: ${UNIT_STATES[state][1]}`,
        `largest error ${percent(error)}`,
        unitAt(cells[dataIndex]) < 0 ? "Its rows are not in this page" : "Click for its rows",
      ];
    }),
    xAxis: { type: "category", data: ranks.map(spanOf), ...named("rank") },
    yAxis: { type: "category", data: steps.map(spanOf), inverse: true, ...named("step"), nameGap: 56 },
    visualMap: heatKey(min, max, [max, min].map(axisLabel.formatter)),
    series: {
      type: "heatmap",
      progressive: 0,
      data: cells.map(datum),
      label: { show: true, color: colour("ink"), formatter: words },
    },
  });
  const onClick = ({ dataIndex }) => {
    if (unitAt(cells[dataIndex]) < 0) return;
    show(unitAt(cells[dataIndex]));
    document.getElementById("unit").scrollIntoView();
  };
  const key = [...new Set(cells.map((cell) => cell[2]))].map((state) => UNIT_STATES[state].join(" "));
  const drawn = chart("Largest error by step and rank", Math.max(140, 46 + 20 * steps.length), settings, onClick);
  return section("Largest error by step and rank", hint(key.join("\u2003")), drawn);
}
