// The page of `compare` and `llm compare`.

const MAX_ROWS_LISTED = 400;
const MAX_RANKED = 10;
const AFTER_KEY_DATA = "Record the layers of this stage and step too, and compare again.";
const NEXT_STEPS = {
  computation: "Give this module the golden run's input and run it alone. Then swap its kernel for a plain one.",
  non_finite: "Run tensortap advisor on the run that holds the NaN or Inf.",
  scale: "Compare this operation's scales and offsets with those that the quantiser wrote.",
  weight: "Check how this weight is loaded, converted and sharded.",
  weights_throughout: "Start both runs from one checkpoint, and compare again.",
  input: "Check the tokenizer, the sampler's seed and the order of the batches.",
  randomness: "Seed both runs or turn dropout off, and compare again.",
  upstream: "Record again with the part that comes before this one.",
  discrete_flip: "Look at the scores that go into the choice. If they are near ties, fix the choice in both runs.",
  setting: "Compare the two runs' configs for this setting.",
  update: "Compare the optimizers' learning rate, betas, epsilon, weight decay and clipping, and their saved state.",
  communication: "Record every rank of this group, and check the reduction's dtype and operation.",
  reduction: "Check that an all-reduce over the tensor-parallel group follows this module.",
};

function comparePage(data) {
  const { answer, units } = data,
    shown = element("div", { id: "unit" });
  const stage = data.stages?.shown ? `${data.stages.shown}, ` : "";
  const places = units.map((unit) => `${stage}step ${unit.step}, rank ${unit.rank}`);
  const picker = element(
    "select",
    { "aria-label": "Step and rank", onchange: () => (show(picker.selectedIndex), picker.focus()) },
    options(places.map((place, at) => (places.indexOf(place) < at ? `${place}, another pass` : place))),
  );
  function show(index) {
    picker.selectedIndex = index;
    fill(shown, unitView(units[index], index === 0 && data.holds_culprit, answer, picker));
  }
  if (units.length) show(0);
  const inputs = ["target ", code(data.dumps[0]), " against golden ", code(data.dumps[1])];
  const heat = data.heat.cells.length > 1 && heatMap(data, show);
  return [inputs, comparisonVerdict(answer, data.stages), shown, heat, rankingTable(answer.ranking), omissions(data)];
}

function comparisonVerdict({ verdict: kind, culprit, missing, sensitivity, unpaired }, stages) {
  if (culprit) {
    const { module, phase, step, rank, operator, cause } = culprit;
    const inModel = phase === "optimizer" ? "the optimizer" : `${moduleName(module)}, in ${phase}`;
    const place = [stages?.of_culprit, stages?.is_in_key_data ? culprit.name : inModel].filter(Boolean).join(", ");
    const narrow = cause === "computation" && !operator && !unpaired && ' Level "mix" records its operators too.';
    return verdict(
      "bad",
      `The runs part in ${place}, at step ${step} on rank ${rank}.`,
      facts(
        ["Why", sentence(culprit.reason)],
        ["Token", culprit.token && `Position ${culprit.token.position} of sequence ${culprit.token.sequence}`],
        ["Source", sourceLine(culprit)],
        ["Defined at", filePlace(culprit.defined_at)],
        ["Try next", stages?.is_in_key_data ? AFTER_KEY_DATA : [NEXT_STEPS[cause], narrow]],
      ),
    );
  }
  if (kind === "identical") return verdict("good", "The runs are identical: every value has the same bits.");
  if (kind === "undetermined") {
    const next = "Record what is missing, or pair other names with a mapping file, and compare again.";
    return verdict(
      "warn",
      "No fault was found, but data is missing.",
      facts(["Missing", bullets(missing.slice(0, 5))], ["Try next", next]),
    );
  }
  const unseen = sensitivity && `A fault that changes an output by less than ${percent(sensitivity.forward)}`;
  const noise = unpaired ? "Rounding or quantisation" : "Rounding";
  return verdict(
    "good",
    `${noise} explains every difference between the runs.`,
    unseen && `${unseen} could go unseen.`,
  );
}

function unitView(unit, isCulprits, { culprit, ranking }, picker) {
  const rows = rowsOf(unit),
    nodes = modulesOf(rows, ranking);
  const blamed = isCulprits ? nodes.get(culprit.module) : undefined;
  const focus =
    rows.find((row) => isCulprits && row.name === culprit.value) ??
    rows.find((row) => row.position === unit.focus) ??
    mostTelling(rows);
  const [title, detail] = [element("h2", {}), element("div", { id: "row" })];
  const list = element("select", { size: 6, "aria-label": "Rows", onchange: () => showRow(listed[list.value]) });
  const showRow = (row) => fill(detail, row && rowDetail(row, unit.pictures.length > 0));
  let listed = [];

  function showModule(node, row = mostTelling(node.rows)) {
    const first = Math.max(node.rows.indexOf(row) - MAX_ROWS_LISTED / 2, 0);
    listed = node.rows.slice(first, first + MAX_ROWS_LISTED);
    const label = (one) => {
      const error = one.error === undefined ? one.origin : percent(one.error);
      const prefix = [`Module.${node.path}.`, `${node.path}/`].find((start) => one.name.startsWith(start)) ?? "";
      return `${originOf(one)[0]} ${error.padEnd(12, "\xa0")} ${one.name.slice(prefix.length)}${one.picture ? " ▦" : ""}`;
    };
    const part = listed.length < node.rows.length ? `${listed.length} of ` : "";
    fill(title, `${part}${counted(node.rows.length, "row")} of ${moduleName(node.path)}`);
    fill(list, options(listed.map(label))).selectedIndex = listed.indexOf(row);
    list.hidden = !row;
    showRow(row);
  }
  const [tree, reveal] = moduleTree(nodes, blamed, showModule);
  function open(row) {
    const node = blamed?.rows.includes(row) ? blamed : nodes.get(row?.module ?? "");
    reveal(node);
    showModule(node, row);
  }
  // Once the tree is in the page, and can scroll.
  queueMicrotask(() => open(focus));

  const plot = element("div", {}),
    marked = unit.focus === null ? null : focus;
  const withInputs = element("input", { type: "checkbox", onchange: () => showPlot() });
  const isPlotted = (row) =>
    row.error !== undefined && (row.isResult || row.origin === "introduced" || withInputs.checked);
  const showPlot = () => fill(plot, errorPlot(rows.filter(isPlotted), marked, isCulprits, open));
  withInputs.checked = !rows.some(isPlotted);
  showPlot();
  const controls = [element("label", {}, withInputs, " inputs and weights too"), picker];
  const left = `This page holds ${whole(rows.length)} of these ${whole(unit.count)} rows, the most telling ones.`;
  const view = [
    element(
      "section",
      {},
      element("div", { class: "bar" }, element("h2", {}, "Relative error in order of execution"), controls),
      plot,
      rows.length < unit.count && hint(left),
    ),
    element("div", { class: "split" }, section("Modules", tree), element("section", {}, title, list, detail)),
  ];
  return element("div", { class: "stack" }, view);
}

/** The first row that introduces an error, or else the result that comes nearest to what is allowed. */
function mostTelling(rows) {
  const nearness = (row) => (row.error === undefined ? -1 : row.isResult * (1 + (row.error / row.allowed || 0)));
  return rows.find((row) => row.origin === "introduced") ?? greatest(rows, nearness);
}

/** The answer to read when every layer differs, as after quantisation. */
function rankingTable(ranking) {
  const row = ({ module, operation, introduced, unexplained }) => [
    code(moduleName(operation ?? module)),
    [percent(introduced ?? Infinity), unexplained && element("span", { class: "bad" }, " ✖ unexplained")],
  ];
  const rows = ranking.slice(0, MAX_RANKED).map(row);
  return rows.length > 1 && section("Most error added in forward", table(["Module", "Error added"], rows));
}

function omissions({ answer, units, unit_count: unitCount, stages }) {
  const { paired, incomparable, target_only: targetOnly, golden_only: goldenOnly } = answer.coverage;
  const by = { elements: "element by element", sketches: "by their summaries", statistics: "by statistics alone" };
  const [held, all] = [units.reduce((sum, unit) => sum + unit.rows.length, 0), paired + targetOnly + goldenOnly];
  const files = answer.reports,
    few = (items) => (items.length > 50 ? [...items.slice(0, 50), "and more"] : items);
  const others = units.length < unitCount && " To see another step and rank here, compare with --step and --rank.";
  return section(
    "What was not compared",
    element(
      "p",
      {},
      `Compared ${counted(paired - incomparable, "value")} ${by[answer.evidence] ?? "in all"}. `,
      `In the target only: ${whole(targetOnly)}. In the golden run only: ${whole(goldenOnly)}. `,
      `Paired, but not comparable: ${whole(incomparable)}.`,
    ),
    titled("Missing", few(answer.missing)),
    titled("Unpaired in the target", few(answer.unpaired?.target ?? [])),
    titled("Unpaired in the golden run", few(answer.unpaired?.golden ?? [])),
    titled("Notes", few(answer.notes)),
    element("h3", {}, "Left to the sheets"),
    element(
      "p",
      { id: "left" },
      `This page holds ${whole(held)} of ${counted(all, "row")}`,
      unitCount > 1 && `, from ${units.length} of ${whole(unitCount)} pairs of step and rank`,
      ".",
      others,
      stages?.shown && ` Its rows and heat map are of ${stages.shown} alone. For another stage, compare its folders.`,
      files.length > 0 && [held < all ? " The rest is left to " : " The sheets are ", code(files[0])],
      files.length > 1 && ` and ${counted(files.length - 1, "more file")}`,
    ),
  );
}
