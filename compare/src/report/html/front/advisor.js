// The advisor's page.

const MAX_LANES = 12;

function advisorPage({ dump, advice, stage, profile }) {
  const { findings, missing, dismissed } = advice,
    [first] = findings;
  const inStage = (spot) => (spot.stage ? `${spot.stage}, ` : "");
  const place = (spot) =>
    `${inStage(spot)}${moduleName(spot.module)}, in ${spot.phase}, at step ${spot.step} on rank ${spot.rank}`;
  const lanes = (finding) => finding.story.length > 0 && story(finding.story);
  const other = (finding, index) =>
    element(
      "section",
      {},
      element(
        "details",
        {},
        element("summary", {}, `Finding ${index + 2}: ${place(finding)}`),
        findingFacts(finding),
        lanes(finding),
      ),
    );
  const dismissal = (one) => [
    `${inStage(one)}step ${one.step}, rank ${one.rank}, `,
    code(one.name),
    one.count > 1 && ` and ${one.count - 1} like it`,
    `: ${one.reason}`,
  ];
  const nothing = () =>
    missing.length
      ? verdict("warn", "Nothing was found, but data is missing.", bullets(missing.slice(0, 5)))
      : verdict("good", "No NaN, Inf or spike does harm, and no ranks disagree.");
  return [
    code(dump),
    first ? verdict("bad", `The fault is born in ${place(first)}.`, findingFacts(first)) : nothing(),
    first?.story.length > 0 && section("From the origin through the ranks", lanes(first)),
    profile?.layers.length > 0 && magnitudes(profile, stage),
    findings.slice(1).map(other),
    section(
      "What was looked at",
      `${counted(advice.tensors, "tensor")} in ${counted(advice.steps, "step")} of ${counted(advice.ranks, "rank")}.`,
      titled("Missing", missing),
      titled("Dismissed", dismissed.map(dismissal)),
      titled("Notes", advice.notes),
    ),
  ];
}

function findingFacts(finding) {
  const lines = (texts) => texts.length > 0 && element("pre", {}, texts.join("\n"));
  const some = (numbers) => `${numbers.slice(0, 16).join(", ")}${numbers.length > 16 ? ", …" : ""}`;
  const repeats = finding.ranks.length + finding.steps.length > 2;
  return facts(
    ["Why", finding.reason],
    ["Source", sourceLine(finding)],
    ["Record", code(finding.name), finding.host && ` on ${finding.host}`],
    ["In", lines(finding.inputs)],
    ["Out", lines(finding.outputs)],
    ["Same on", repeats && `ranks ${some(finding.ranks)} in steps ${some(finding.steps)}`],
    ["Confidence", `${finding.confidence}`, bullets(finding.missing)],
  );
}

/** Each rank is a lane, and the events are numbered as in the table under them. */
function story(events) {
  const involved = [...new Set([...events.map((event) => event.rank), ...events.flatMap((event) => event.to)])];
  const own = involved.slice(0, MAX_LANES).sort((a, b) => a - b),
    rest = involved.length - own.length;
  const lanes = [...own.map((rank) => `rank ${rank}`), ...(rest ? [`${whole(rest)} more`] : [])];
  const laneOf = (rank) => (own.includes(rank) ? own.indexOf(rank) : own.length);
  const tones = { origin: "bad", harm: "warn", sent: "target" };
  const symbols = { origin: "diamond", harm: "rect", sent: "roundRect" };
  const caption = ({ turn, name, what, step }) =>
    ({ origin: "origin", passes: "", headroom: `step ${step}`, sent: name.split(".")[1] })[turn] ??
    what.split(":")[0].replace(/^(reaches )?the /, "");
  const settings = () => {
    const [nodes, links, latest] = [[], [], new Map()];
    const add = (lane, node, from) => {
      if (from !== undefined) links.push({ source: from, target: nodes.length });
      latest.set(lane, nodes.length);
      return nodes.push(node) - 1;
    };
    events.forEach((event, at) => {
      const lane = laneOf(event.rank),
        itemStyle = { color: colour(tones[event.turn] ?? "faint") };
      const label = { show: true, color: colour("card"), fontWeight: "bold", formatter: `${at + 1}` };
      const look = { symbol: symbols[event.turn], symbolSize: event.turn === "origin" ? 32 : 22, itemStyle, label };
      const from = add(lane, { value: [at, lane, at], ...look }, latest.get(lane));
      for (const to of new Set(event.to.map(laneOf))) {
        add(to, { value: [at + 0.6, to, at], symbolSize: 9, itemStyle }, from);
      }
    });
    const formatter = ({ dataIndex }) => caption(events[dataIndex]);
    return {
      grid: { left: 70, right: 30, top: 10, bottom: 6 },
      tooltip: tooltip(({ value }) => (value ? [events[value[2]].name, events[value[2]].what] : ["leads to"])),
      xAxis: { type: "value", show: false, min: -0.5, max: events.length },
      yAxis: { type: "category", data: lanes, inverse: true, splitLine: { show: true }, axisTick: { show: false } },
      series: [
        {
          type: "graph",
          coordinateSystem: "cartesian2d",
          data: nodes,
          links,
          edgeSymbol: ["none", "arrow"],
          edgeSymbolSize: 8,
          lineStyle: { color: colour("faint"), width: 1.5, opacity: 1 },
        },
        {
          type: "scatter",
          silent: true,
          symbolSize: 30,
          z: 5,
          itemStyle: { color: "transparent", opacity: 1 },
          data: events.map((event, at) => [at, laneOf(event.rank)]),
          label: {
            show: true,
            position: "top",
            distance: 3,
            color: colour("ink"),
            backgroundColor: colour("card"),
            formatter,
          },
          labelLayout: { hideOverlap: true },
        },
      ],
    };
  };
  const row = (event, at) => [`${at + 1}`, `${event.step}`, `${event.rank}`, code(event.name), event.what];
  return [
    chart("Ranks as lanes, with the path from the origin", 30 + (lanes.length > 6 ? 44 : 60) * lanes.length, settings),
    table(["Event", "Step", "Rank", "Record", "What happens"], events.map(row)),
  ];
}
