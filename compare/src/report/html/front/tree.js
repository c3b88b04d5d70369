// The module tree, which follows the ARIA pattern for trees.

const MAX_MATCHES = 300;

/** Nodes by path. Each knows its rows, and the most error that it or anything in it introduces. */
function modulesOf(rows, ranking) {
  const made = (path, name, parent) => ({ path, name, parent, children: [], rows: [], introduced: 0, adds: 0 });
  const nodes = new Map([["", { ...made("", "(model)"), depth: 0, isOpen: true }]]);
  const nodeAt = (path) => {
    if (!nodes.has(path)) {
      const cut = Math.max(path.lastIndexOf("."), path.lastIndexOf("/"));
      const parent = nodeAt(path.slice(0, Math.max(cut, 0)));
      nodes.set(path, { ...made(path, path.slice(cut + 1), parent), depth: parent.depth + 1 });
      parent.children.push(nodes.get(path));
    }
    return nodes.get(path);
  };
  for (const row of rows) {
    nodeAt(row.module).rows.push(row);
    if (row.origin === "inherited") for (const outer of lineage(nodeAt(row.module))) outer.inheritsIn ??= row.phase;
    if (row.origin !== "introduced") continue;
    const maker = nodeAt(row.madeIn);
    if (row.madeIn !== row.module) maker.rows.push(row);
    maker.introduced = Math.max(maker.introduced, row.error || Number.MIN_VALUE);
    for (const outer of lineage(maker.parent)) outer.holdsFault = true;
  }
  for (const { module, operation, introduced } of ranking) {
    const node = nodes.get(operation) ?? nodes.get(module);
    if (node) node.adds = introduced;
  }
  return nodes;
}

const lineage = (node) => (node ? [node, ...lineage(node.parent)] : []);

/** A tone, and words that say the same. */
function badge(node, culprit) {
  const has = (origin) => node.rows.some((row) => row.origin === origin);
  const size = node.introduced > Number.MIN_VALUE ? ` ${percent(node.introduced)}` : "";
  if (node === culprit) return ["bad", `✖ culprit${size}`];
  if (node.introduced) return ["bad", `✖ introduces${size}`];
  if (node.holdsFault || lineage(culprit).includes(node)) return ["bad", "✖ within"];
  if (node.adds) return ["warn", `▲ adds ${percent(node.adds)}`];
  // Every layer before a fault gets wrong gradients, which must not hide that its forward is sound.
  if (node.inheritsIn) return ["faint", node.inheritsIn === "backward" ? "gradient inherits" : "inherits"];
  if (has("rounding") || has("identical")) return ["good", "✓"];
  return ["faint", node.rows.length ? "not compared" : ""];
}

/** Gives the search box and the tree, and a function that opens the tree at a node. */
function moduleTree(nodes, culprit, onChoose) {
  const box = element("div", { role: "tree", tabindex: 0, "aria-label": "Modules", onkeydown });
  const status = element("p", { class: "faint", role: "status" });
  const search = element("input", {
    type: "search",
    placeholder: "Search modules (press /)",
    "aria-label": "Search modules",
    oninput: render,
    onkeydown(event) {
      if (!["Enter", "ArrowDown"].includes(event.key) || !shown.length) return;
      event.preventDefault();
      box.focus();
      choose(shown[0]);
    },
  });
  let shown = [],
    items = [],
    chosen;

  function render() {
    const query = search.value.trim().toLowerCase();
    const opened = (node) => [node, ...(node.isOpen ? node.children.flatMap(opened) : [])];
    const matches = query && [...nodes.values()].filter((node) => node.path.toLowerCase().includes(query));
    shown = matches ? matches.slice(0, MAX_MATCHES) : opened(nodes.get(""));
    items = shown.map((node, index) => item(node, index, Boolean(query)));
    fill(box, items);
    fill(status, matches && `${whole(matches.length)} found${matches[MAX_MATCHES] ? `, ${MAX_MATCHES} shown` : ""}`);
    mark();
  }

  function item(node, index, isFlat) {
    const opens = !isFlat && node.children.length > 0,
      [tone, words] = badge(node, culprit);
    const level = isFlat ? 1 : node.depth + 1;
    const state = { "aria-level": level, "aria-expanded": opens ? Boolean(node.isOpen) : null };
    const onclick = (event) => {
      if (opens && (!node.isOpen || node === chosen || event.target === made.firstChild)) toggle(node);
      choose(node);
    };
    const made = element(
      "div",
      { role: "treeitem", id: `module-${index}`, title: node.path, onclick, ...state },
      element("span", { "aria-hidden": true }, opens && (node.isOpen ? "▾" : "▸")),
      element("span", {}, isFlat ? node.path : node.name),
      element("span", { class: tone }, words),
    );
    // From nothing at a millionth to the deepest at 100 %.
    const heat = Math.min(Math.max(1 + Math.log10(node.introduced || node.adds) / 6, 0), 1);
    made.style.background = `color-mix(in srgb, var(--${node.introduced ? "bad" : "warn"}) ${22 * heat}%, transparent)`;
    made.style.paddingLeft = `${14 * (level - 1)}px`;
    return made;
  }

  function mark() {
    items.forEach((made, index) => made.setAttribute("aria-selected", shown[index] === chosen));
    const current = items[shown.indexOf(chosen)];
    box.setAttribute("aria-activedescendant", current?.id ?? "");
    // Not scrollIntoView, which would move the page too.
    const offset = current ? current.offsetTop - box.scrollTop : 0;
    if (offset < 0 || offset > box.clientHeight - 24) box.scrollTop += offset - box.clientHeight / 2;
  }

  function toggle(node) {
    node.isOpen = !node.isOpen;
    render();
  }

  function choose(node) {
    if (!node || node === chosen) return;
    chosen = node;
    for (const outer of lineage(node.parent)) outer.isOpen = true;
    mark();
    onChoose(node);
  }

  function onkeydown(event) {
    const at = shown.indexOf(chosen),
      opens = items[at]?.hasAttribute("aria-expanded");
    const action = {
      ArrowDown: () => choose(shown[at + 1]),
      ArrowUp: () => choose(shown[at - 1]),
      Home: () => choose(shown[0]),
      End: () => choose(shown.at(-1)),
      ArrowRight: () => opens && (chosen.isOpen ? choose(shown[at + 1]) : toggle(chosen)),
      ArrowLeft: () => (opens && chosen.isOpen ? toggle(chosen) : choose(shown.find((node) => node === chosen.parent))),
      Enter: () => opens && toggle(chosen),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  function reveal(node) {
    for (const outer of lineage(node.parent)) outer.isOpen = true;
    [chosen, search.value] = [node, ""];
    render();
  }
  return [[search, status, box], reveal];
}
