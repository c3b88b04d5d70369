// Magnitude over layers and steps, against the dtype's end.

/** A dtype that ends this many times above every value is left off the plot, which it would flatten. */
const FAR_LIMIT = 1e8;

function magnitudes({ rank, steps, layers, layer_count: layerCount }, stage) {
  const peak = (layer) => Math.max(...layer.sizes.map((size) => size?.[0] ?? 0));
  const nearest = greatest(layers, (layer) => peak(layer) / layer.limit),
    origin = layers.findIndex((one) => one.is_origin);
  const highest = peak(greatest(layers, peak)),
    backward = layers.findIndex((layer) => layer.phase === "backward");
  const ends = new Map(layers.map((layer) => [layer.dtype, layer.limit]));
  const near = [...ends].filter(([, limit]) => limit < highest * FAR_LIMIT);
  const hasBad = layers.some((layer) => layer.sizes.some((size) => size?.[1]));
  const values = layers.flatMap((layer) => layer.sizes.map((size) => size?.[0])).filter((size) => size > 0);
  const scale = logScale([...values, ...near.map(([, limit]) => limit), ...(hasBad ? [Infinity] : [])], number, 18);
  const place = (size) => (size?.[0] ? scale.place(size[0]) : null);
  const told = (size) => `${size[0] ? number(size[0], 3) : ""}${size[1] ? " ✖ NaN or Inf" : ""}` || "0";
  const limits = () =>
    near.map(([dtype, limit]) => [
      { yAxis: scale.place(limit) },
      `${dtype} ends at ${number(limit, 5)}`,
      "bad",
      "insideStartTop",
    ]);
  const crosses = (data) => ({
    type: "scatter",
    name: "NaN or Inf",
    symbol: CROSS,
    symbolSize: 8,
    color: colour("bad"),
    clip: false,
    data,
  });
  const frame = { grid: { left: 64, right: 24, top: 48, bottom: 44 }, yAxis: scale.axis };
  const overLayers = () => ({
    ...frame,
    legend: { icon: "rect", itemHeight: 3, itemWidth: 14, data: steps.map((step) => `step ${step}`), type: "scroll" },
    dataZoom: zoom(),
    tooltip: tooltip(([{ axisValue }]) => {
      const { name, phase, dtype, sizes } = layers[axisValue];
      const lines = sizes.map((size, at) => size && `step ${steps[at]}: ${told(size)}`);
      return [`${moduleName(name)}, ${phase}, ${dtype}`, ...lines];
    }, "axis"),
    xAxis: { type: "category", data: layers.map((_, at) => at), axisTick: { show: false } },
    series: [
      ...steps.map((step, at) => ({
        type: "line",
        name: `step ${step}`,
        symbol: layers.length > 1 ? "none" : "circle",
        color: colour(at === steps.length - 1 ? "target" : "faint"),
        lineStyle: at === steps.length - 1 ? { width: 1.8 } : { width: 0.8, opacity: 0.3 + (0.4 * at) / steps.length },
        data: layers.map((layer) => place(layer.sizes[at])),
      })),
      {
        ...crosses(layers.flatMap((layer, at) => (layer.sizes.at(-1)?.[1] ? [[at, scale.axis.max]] : []))),
        markLine: rules(
          ...limits(),
          backward > 0 && [{ xAxis: backward }, "backward", "faint", "insideStartTop"],
          origin >= 0 && [{ xAxis: origin }, "origin", "bad"],
        ),
      },
    ],
  });
  const followed = layers[origin] ?? nearest;
  const overSteps = () => ({
    ...frame,
    tooltip: tooltip(([{ axisValue }]) => {
      const size = followed.sizes[steps.indexOf(Number(axisValue))];
      return [`step ${axisValue}: ${size ? told(size) : "not recorded"}`];
    }, "axis"),
    xAxis: { type: "category", data: steps.map(String), ...named("step") },
    series: [
      { type: "line", color: colour("target"), data: followed.sizes.map(place) },
      {
        ...crosses(followed.sizes.flatMap((size, at) => (size?.[1] ? [[at, scale.axis.max]] : []))),
        markLine: rules(...limits()),
      },
    ],
  });
  const plot = (title, settings) => element("div", {}, element("h3", {}, title), chart(title, 320, settings));
  return section(
    `Largest magnitude on rank ${rank}${stage ? `, in ${stage}` : ""}`,
    element(
      "p",
      {},
      "Nearest to the end of its dtype is ",
      code(moduleName(nearest.name)),
      `, in ${nearest.phase}: up to ${number(peak(nearest), 3)}, and ${nearest.dtype} ends at ${number(nearest.limit, 5)}`,
      near.length ? "." : ", far above this plot.",
    ),
    element(
      "div",
      { class: "split wide-first" },
      plot("Over layers, in order of execution", overLayers),
      plot(`Over steps, in ${moduleName(followed.name)}`, overSteps),
    ),
    layers.length < layerCount && hint(`Of ${whole(layerCount)} layers, the worst of each stretch is shown.`),
  );
}
