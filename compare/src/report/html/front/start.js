// Draws the page that the data asks for.

const data = JSON.parse(document.getElementById("data").textContent);
const system = matchMedia("(prefers-color-scheme: dark)"),
  root = document.documentElement;
const themeButton = element("button", { onclick: () => setTheme(root.dataset.theme !== "dark") });

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  fill(themeButton, isDark ? "Light" : "Dark");
  redrawCharts();
}

setTheme(system.matches);
system.addEventListener("change", () => setTheme(system.matches));
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target === search) return;
  event.preventDefault();
  search.focus();
  search.select();
});

const [inputs, ...parts] = { compare: comparePage, advisor: advisorPage, curves: curvesPage }[data.command](data);
const name = element("strong", {}, `tensortap ${data.command}`);
document.body.append(
  element("header", {}, name, element("span", { class: "faint" }, inputs), themeButton),
  element("main", { class: "stack" }, parts),
);
