// Error against order of execution.

const BAND_STRETCHES = 120;

function errorPlot(rows, marked, isCulprit, onChoose) {
  if (!rows.length) return hint("Nothing was compared in this step and rank.");
  const band = roundoffBand(rows),
    backward = rows.find((row) => row.phase === "backward");
  const scale = logScale([...rows.map((row) => row.error), ...band.flatMap(([, ...ends]) => ends)], percent);
  const points = (name, origins, tone, symbol, symbolSize) => ({
    type: "scatter",
    name,
    symbol,
    symbolSize,
    color: colour(tone),
    progressive: 0,
    clip: false,
    z: symbolSize,
    data: rows.flatMap((row, at) => (origins.includes(row.origin) ? [[row.position, scale.place(row.error), at]] : [])),
  });
  const edge = { type: "line", symbol: "none", silent: true, step: "end", lineStyle: { width: 0 }, z: 1 };
  const size = rows.length > 1500 ? 4 : 6;
  const settings = () => ({
    grid: { left: 70, right: 40, top: 44, bottom: 44 },
    legend: { right: 0, data: [{ name: "expected round-off", icon: "rect" }, "rounding", "inherited", "introduced"] },
    tooltip: tooltip(({ value: [, , at] }) => [
      rows[at].name,
      `${rows[at].origin}: ${percent(rows[at].error)}, with ${percent(rows[at].allowed)} allowed`,
    ]),
    dataZoom: zoom(),
    xAxis: { type: "value", min: 0, max: "dataMax", minInterval: 1, splitLine: { show: false } },
    yAxis: scale.axis,
    series: [
      {
        ...edge,
        name: "expected round-off",
        color: colour("band"),
        areaStyle: { origin: "start", opacity: 1 },
        data: band.map(([position, allowed]) => [position, scale.place(allowed)]),
      },
      points("rounding", ["rounding", "identical"], "good", "circle", size),
      points("inherited", ["inherited"], "warn", "triangle", size + 1),
      points("introduced", ["introduced"], "bad", CROSS, 12),
      {
        ...edge,
        markLine: rules(
          backward && [{ xAxis: backward.position }, "backward", "faint", "insideStartTop"],
          marked && [{ xAxis: marked.position }, isCulprit ? "culprit" : "first finding", "bad"],
        ),
      },
    ],
  });
  const onClick = ({ seriesType, value }) => seriesType === "scatter" && onChoose(rows[value[2]]);
  return chart("Relative error against order of execution, on a log scale", 300, settings, onClick);
}

/**
 * What rounding is allowed, as the upper quartile of each stretch. After a fault the allowance holds the fault's
 * error too, so there the band stays where it was.
 */
function roundoffBand(rows) {
  const length = Math.max(Math.ceil(rows.length / BAND_STRETCHES), 8),
    band = [];
  const fault = rows.findIndex((row) => ["introduced", "inherited"].includes(row.origin));
  const sound = rows.slice(0, fault < 0 ? rows.length : fault + (rows[fault].origin === "introduced"));
  for (let start = 0; start < sound.length; start += length) {
    const stretch = sound.slice(start, start + length).map((row) => row.allowed);
    const allowed = stretch.filter((one) => one > 0 && one < Infinity).sort((a, b) => a - b);
    if (allowed.length)
      band.push([band.length ? sound[start].position : 0, allowed[Math.floor(0.75 * allowed.length)]]);
  }
  if (!band.length) band.push([0, greatest(rows, (row) => row.roundoff).roundoff]);
  return [...band, [rows.at(-1).position, band.at(-1)[1]]];
}
