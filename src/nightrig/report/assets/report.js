// The list of all tests. Job text reaches the document only as text nodes.
"use strict";

const PAGE = 100;
const STATUSES = ["new", "flaky", "fixed", "known"];
const byId = (id) => document.getElementById(id);
const filters = byId("filters").elements;
const OUTCOMES = [...filters.outcome.options].slice(1).map((option) => option.value);
const slices = [...document.querySelectorAll('script[type="application/json"]')].map((data) =>
  JSON.parse(data.textContent),
);
const notableOf = (job, row) => job.notable[job.noted[row]];
const total = slices.reduce((sum, job) => sum + job.ids.length, 0);
let matches = [];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function searchable(job) {
  job.lower ??= {
    ids: job.ids.map((id) => id.toLowerCase()),
    messages: job.messages.map((message) => message.toLowerCase()),
  };
  return job.lower;
}

function says(job, row, word) {
  const { ids, messages } = searchable(job);
  return ids[row].includes(word) || messages[job.said[row]].includes(word);
}

function matching() {
  const words = filters.search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const status = filters.status.value;
  const outcome = filters.outcome.value && String(OUTCOMES.indexOf(filters.outcome.value));
  const group = filters.group.value;
  const ranks = [[], ...STATUSES.map(() => [])];
  slices.forEach((job) => {
    const number = job.job;
    if (filters.job.value && filters.job.value !== String(number)) return;
    for (let row = 0; row < job.ids.length; row++) {
      const notable = notableOf(job, row);
      if (outcome && job.outcomes[row] !== outcome) continue;
      if (status && notable?.status !== status) continue;
      if (group && `${number}:${notable?.group}` !== group) continue;
      if (!words.every((word) => says(job, row, word))) continue;
      ranks[notable ? STATUSES.indexOf(notable.status) : STATUSES.length].push({ job, row });
    }
  });
  const found = [].concat(...ranks);
  if (filters.order.value) found.sort((a, b) => b.job.seconds[b.row] - a.job.seconds[a.row]);
  return found;
}

function evidence(job, row) {
  const notable = notableOf(job, row) ?? {};
  const message = job.messages[job.said[row]];
  const remarks = {
    Job: job.id,
    Group: job.groups[notable.group],
    Baseline: notable.reason,
    Since: notable.since,
    Crash: notable.crash,
  };
  const nodes = Object.entries(remarks)
    .filter(([, text]) => text)
    .map(([name, text]) => element("p", "remark", element("b", "", name), " ", text));
  const texts = notable.texts ?? [];
  if (message && texts[0]?.[0] !== "Message") nodes.push(element("pre", "", message));
  for (const [title, text] of texts) nodes.push(element("h5", "", title), element("pre", "", text));
  if (notable.cut) nodes.push(element("p", "muted", "run.json has this test's traceback and output."));
  if (job.repro && notable.status) {
    const line = `${job.repro} ${notable.option ?? `--test '${job.ids[row]}'`}`.trim();
    nodes.push(element("div", "command", element("code", "", line), element("button", "copy", "Copy")));
  }
  return nodes;
}

function testRow({ job, row }) {
  const outcome = OUTCOMES[job.outcomes[row]];
  const status = notableOf(job, row)?.status;
  const where = `${job.id}${job.simulated ? " (simulated)" : ""} · ${(job.seconds[row] ?? 0).toFixed(2)}s`;
  const name = element("span", "id", job.ids[row].slice(0, 2000));
  const summary = element(
    "summary",
    "",
    element("span", `outcome ${status === "known" ? status : outcome}`, outcome.replace("_", " ")),
    name,
    element("span", "where", status && status !== outcome ? element("span", `tag ${status}`, status) : "", where),
    element("span", "said", job.messages[job.said[row]].trim().split("\n", 1)[0]),
  );
  const details = element("details", "test", summary);
  details.addEventListener("toggle", () => details.append(...evidence(job, row)), { once: true });
  return details;
}

function showMore() {
  const shown = byId("rows").childElementCount;
  byId("rows").append(...matches.slice(shown, shown + PAGE).map(testRow));
  byId("more").hidden = shown + PAGE >= matches.length;
}

function refresh() {
  matches = matching();
  const [job, group] = filters.group.value.split(":");
  const within = group ? `, in the group ${slices.find((slice) => slice.job === Number(job)).groups[group]}` : "";
  byId("count").textContent = `${matches.length.toLocaleString("en")} of ${total.toLocaleString("en")} tests${within}`;
  byId("rows").replaceChildren();
  showMore();
}

function filterBy(values) {
  for (const name of ["search", "status", "outcome", "job", "order", "group"]) {
    filters[name].value = values[name] ?? "";
  }
  refresh();
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard. The command stays selected.
    button.textContent = "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function toggleTheme() {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
}

document.addEventListener("click", ({ target }) => {
  const link = target.closest('a[href^="#"]');
  if (link?.hash === "#tests") filterBy(link.dataset);
  if (link?.hash.startsWith("#job-")) byId(link.hash.slice(1)).open = true;
  if (target.matches(".copy")) copy(target);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  filters.search.focus();
});
byId("filters").addEventListener("input", ({ target }) => {
  if (target === filters.job || target === filters.status) filters.group.value = "";
  refresh();
});
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("clear").addEventListener("click", () => filterBy({}));
byId("more").addEventListener("click", showMore);
byId("theme").addEventListener("click", toggleTheme);
refresh();
