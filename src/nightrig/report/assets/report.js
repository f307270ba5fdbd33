// The list of all tests, and the page's address. Job text reaches the document only as text nodes.
//
// The address holds all that the reader has chosen, after its "#":
//   the place    cause=ID, job=ID, job=ID&test=ID, or at=ELEMENT (which may be written as only ELEMENT)
//   the filters  one key for each field of the form
//   open=KEY     for each further open row, and rows=N after "Show more"
"use strict";

const PAGE = 100;
const MOST_RESTORED_ROWS = 5000;
const STATUSES = ["new", "flaky", "fixed", "known"];
const PLACE = ["at", "cause", "job", "test"];
const FILTERS = ["search", "status", "outcome", "within", "group", "order"];

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const filters = byId("filters").elements;
const OUTCOMES = [...filters.outcome.options].slice(1).map((option) => option.value);
const [jobs, ...slices] = all('script[type="application/json"]').map((data) => JSON.parse(data.textContent));
const total = slices.reduce((sum, slice) => sum + slice.ids.length, 0);
const groups = jobs.flatMap((job) => job.groups);
jobs.forEach((job) => job.groups.forEach((group, number) => (group.key = `${job.id}/${number}`)));
slices.forEach((slice) => (slice.job = jobs[slice.job]));

const keyOf = (node) => decodeURIComponent(node.dataset.key ?? "");
const keyed = new Map(all("[data-key]").map((node) => [keyOf(node), node]));
const notableOf = (slice, row) => slice.notable[slice.noted[row]];
const rowKey = ({ slice, row }) => `row/${slice.job.id}/${slice.ids[row]}`;
const number = (count) => count.toLocaleString("en");

// The rows that have never been open, and so have no evidence yet.
const unfilled = new WeakMap();
let matches = [];
let place = {};
let opened = new Set();
let isTyping = false;

// Searching

function searchable(slice) {
  const wordsOf = (notable) => {
    const group = slice.job.groups[notable?.group];
    return [group?.cause, group?.title, group?.words, notable?.said, notable?.reason].join("\n");
  };
  slice.lower ??= {
    ids: slice.ids.map((id, row) => (row in slice.names ? `${id}\n${slice.names[row]}` : id).toLowerCase()),
    messages: slice.messages.map((message) => message.toLowerCase()),
    causes: slice.notable.map((notable) => wordsOf(notable).toLowerCase()),
  };
  return slice.lower;
}

function says(slice, row, word) {
  const { ids, messages, causes } = searchable(slice);
  return (
    ids[row].includes(word) || messages[slice.said[row]].includes(word) || causes[slice.noted[row]].includes(word)
  );
}

// The filter names one group of one job, or all groups of a cause.
const isChosen = (group, wanted) => group?.key === wanted || group?.cause === wanted;

function matching({ search = "", status, outcome, within, group, order }) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const code = outcome && String(OUTCOMES.indexOf(outcome));
  const ranks = [[], ...STATUSES.map(() => [])];
  for (const slice of slices) {
    if (within && within !== slice.job.id) continue;
    for (let row = 0; row < slice.ids.length; row++) {
      const notable = notableOf(slice, row);
      if (code && slice.outcomes[row] !== code) continue;
      if (status && notable?.status !== status) continue;
      if (group && !isChosen(slice.job.groups[notable?.group], group)) continue;
      if (!words.every((word) => says(slice, row, word))) continue;
      ranks[notable ? STATUSES.indexOf(notable.status) : STATUSES.length].push({ slice, row });
    }
  }
  const found = [].concat(...ranks);
  if (order) found.sort((a, b) => b.slice.seconds[b.row] - a.slice.seconds[a.row]);
  return found;
}

function chosenFilters() {
  return Object.fromEntries(FILTERS.map((name) => [name, filters[name].value]).filter(([, value]) => value));
}

// Drawing the list

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const link = (href, text, className = "") => Object.assign(element("a", className, text), { href });
const hashOf = (values) => `#${new URLSearchParams(values)}`;
const remark = (name, content) => content && element("p", "remark", element("b", "", name), " ", content);
const command = (line) => element("div", "command", element("code", "", line), element("button", "copy", "Copy"));

function causeNodes(job, group) {
  const onset = keyed.get(`group/${group.key}`)?.querySelector(".onset");
  const title = group.cause ? link(hashOf({ cause: group.cause, job: job.id }), group.title) : group.title;
  return [remark("Cause", title), onset?.cloneNode(true) ?? remark("First bad night", group.began)];
}

function evidence({ slice, row }) {
  const { job } = slice;
  const notable = notableOf(slice, row) ?? {};
  const { texts = [], core } = notable;
  const group = job.groups[notable.group];
  const message = slice.messages[slice.said[row]];
  const option = notable.option ?? `--test '${slice.ids[row]}'`;
  const nodes = [
    link(hashOf({ job: job.id, test: slice.ids[row] }), "Copy link", "permalink"),
    remark("Job", link(hashOf({ job: job.id }), job.id)),
    ...(group ? causeNodes(job, group) : []),
    remark("Baseline", notable.reason),
    remark("Fails since", notable.since),
    !texts.length && message.trim().includes("\n") && element("pre", "", message),
    ...texts.flatMap(([title, text]) => [element("h5", "", title), element("pre", "", text)]),
    notable.cut && element("p", "muted", "run.json has this test's traceback, stacks and output."),
    job.repro && notable.status && command(`${job.repro} ${option}`.trim()),
    core && element("div", "core", command(core.command), link(core.address, core.name)),
    core?.remark && element("p", "remark", core.remark),
  ];
  return element("div", "body", ...nodes.filter(Boolean));
}

function testRow(match) {
  const { slice, row } = match;
  const outcome = OUTCOMES[slice.outcomes[row]];
  const { status, said } = notableOf(slice, row) ?? {};
  const where = `${slice.job.id}${slice.job.simulated ? " (simulated)" : ""} · ${slice.seconds[row].toFixed(2)}s`;
  const summary = element(
    "summary",
    "",
    element("span", `outcome ${status === "known" ? status : outcome}`, outcome.replace("_", " ")),
    element("span", "id", slice.names[row] ?? slice.ids[row].slice(0, 2000)),
    element("span", "where", status && status !== outcome ? element("span", `tag ${status}`, status) : "", where),
    element("span", "said", said ?? slice.messages[slice.said[row]].trim().split("\n", 1)[0]),
  );
  const details = element("details", "test", summary);
  details.dataset.key = encodeURIComponent(rowKey(match));
  details.open = opened.has(rowKey(match));
  if (details.open) details.append(evidence(match));
  else unfilled.set(details, match);
  return details;
}

// Adds rows to the list, and returns the first of them.
function addRows(count) {
  const shown = byId("rows").childElementCount;
  const rows = matches.slice(shown, shown + count).map(testRow);
  byId("rows").append(...rows);
  byId("more").hidden = shown + count >= matches.length;
  return rows[0];
}

// Moves the open rows that lie beyond the first `count` to the top, where the reader can see them.
function withOpenRowsInView(found, count) {
  if (![...opened].some((key) => key.startsWith("row/"))) return found;
  const beyond = new Set(found.filter((match, index) => index >= count && opened.has(rowKey(match))));
  return [...beyond].concat(found.filter((match) => !beyond.has(match)));
}

function drawList(found, count) {
  const { search, order, ...narrowing } = chosenFilters();
  const hidden = found.length || !Object.keys(narrowing).length ? 0 : matching({ search }).length;
  matches = found;
  byId("count").textContent = `${number(found.length)} of ${number(total)} tests`;
  byId("chip").hidden = !narrowing.group;
  byId("chip").firstElementChild.textContent = groups.find((group) => isChosen(group, narrowing.group))?.title ?? "unknown";
  byId("widen").hidden = !hidden;
  byId("widen").textContent = `Show the ${number(hidden)} that the filters hide`;
  byId("rows").replaceChildren();
  addRows(count);
}

function filtersChanged(byTyping = false) {
  drawList(matching(chosenFilters()), PAGE);
  opened = new Set(all("details[data-key][open]").map(keyOf));
  place = { at: "tests" };
  // All the keys of one word are one step for Back.
  writeAddress(byTyping && isTyping ? "replaceState" : "pushState");
  isTyping = byTyping;
}

function clearFilters(names) {
  for (const name of names) filters[name].value = "";
  filtersChanged();
  filters.search.focus();
}

// The address

function parse(hash) {
  const text = hash.slice(1);
  return new URLSearchParams(text && !text.includes("=") ? { at: text } : text);
}

function pick(values, names) {
  return Object.fromEntries(names.map((name) => [name, values.get(name)]).filter(([, value]) => value));
}

const placeKey = () => `${place.at === "tests" ? "row" : "test"}/${place.job}/${place.test}`;

// `shown` marks an entry of the browser's history that the browser scrolls by itself.
function writeAddress(method, values = { ...place, ...chosenFilters() }, state = "shown") {
  const address = new URLSearchParams(values);
  for (const key of opened) if (key !== placeKey()) address.append("open", key);
  if (!("rows" in values) && byId("rows").childElementCount > PAGE) address.set("rows", byId("rows").childElementCount);
  const hash = `#${address}`;
  history[hash === location.hash ? "replaceState" : method](state, "", hash);
}

function findTest() {
  const has = (slice) => (!place.job || slice.job.id === place.job) && slice.ids.includes(place.test);
  place.job = slices.find(has)?.job.id ?? place.job;
  if (keyed.has(placeKey())) return keyed.get(placeKey());
  if (!slices.some(has)) return `This run has no test ${place.test}${place.job ? ` in the job ${place.job}` : ""}.`;
  place.at = "tests";
  opened.add(placeKey());
  return null;
}

function findCause() {
  const cards = all("[data-cause]").filter((card) => card.dataset.cause === place.cause);
  const card = cards.find((each) => keyOf(each).startsWith(`group/${place.job}/`)) ?? cards[0];
  if (card) return card;
  if (!groups.some((group) => group.cause === place.cause)) return `No test of this run fails with the cause ${place.cause}.`;
  // The page has no room for a card of this cause, so the list shows its tests.
  for (const name of FILTERS) filters[name].value = name === "group" ? place.cause : "";
  return byId("tests");
}

// Returns the element that the place names, or a sentence if there is none. A row is not drawn yet, and gives null.
function findPlace() {
  if (place.test) return findTest();
  if (place.cause) return findCause();
  if (!place.job) return byId(place.at);
  const index = jobs.findIndex((job) => job.id === place.job);
  return byId(`new-${index}`) ?? byId(`job-${index}`) ?? `This run has no job ${place.job}.`;
}

function unfold(target) {
  let fold = (target.matches("[data-cause]") && target.querySelector(".test")) || target.closest("details");
  for (; fold; fold = fold.parentElement.closest("details")) opened.add(keyOf(fold));
}

// Makes the page show what its address says.
function showAddress() {
  const address = parse(location.hash);
  place = pick(address, PLACE);
  opened = new Set(address.getAll("open"));
  isTyping = false;
  for (const name of FILTERS) {
    filters[name].value = address.get(name) ?? "";
    if (filters[name].selectedIndex < 0) filters[name].selectedIndex = 0;
  }
  let target = findPlace();
  byId("missing").hidden = typeof target !== "string";
  if (typeof target === "string") target = Object.assign(byId("missing"), { textContent: target });
  if (target) unfold(target);
  for (const [key, node] of keyed) if (node.matches("details")) node.open = opened.has(key);
  const count = Math.min(Math.max(parseInt(address.get("rows")) || 0, PAGE), MOST_RESTORED_ROWS);
  drawList(withOpenRowsInView(matching(chosenFilters()), count), count);
  target ??= all("#rows .test").find((row) => keyOf(row) === placeKey());
  if (!target && Object.keys(chosenFilters()).length) target = byId("tests");
  for (const node of all(".target")) node.classList.remove("target");
  if (target && (place.test || place.cause)) target.classList.add("target");
  if (target && history.state !== "shown") moveTo(target);
  history.replaceState("shown", "");
}

function moveTo(target) {
  const focused = target.matches("details") ? target.firstElementChild : Object.assign(target, { tabIndex: -1 });
  focused.focus({ preventScroll: true });
  // A test is shown with the heading of its cause, if both fit on the screen.
  const card = target.closest(".finding") ?? target;
  const distance = target.getBoundingClientRect().top - card.getBoundingClientRect().top;
  (distance < innerHeight / 2 ? card : target).scrollIntoView();
}

// Follows a link within the page. Open rows stay open, and the filters stay unless the link is to the list.
function follow(anchor) {
  const wanted = pick(parse(anchor.hash), [...PLACE, ...FILTERS]);
  const setsList = ["test", ...FILTERS].some((name) => name in wanted);
  if (setsList) {
    opened = new Set([...opened].filter((key) => !key.startsWith("row/")));
    byId("rows").replaceChildren();
  }
  place = pick(parse(anchor.hash), PLACE);
  writeAddress("pushState", setsList ? wanted : { ...wanted, ...chosenFilters() }, null);
  showAddress();
}

function placeOf(anchor) {
  return { ...(anchor.closest("#rows") && { at: "tests" }), ...pick(parse(anchor.hash), PLACE) };
}

function toggled(details) {
  const key = keyOf(details);
  if (unfilled.has(details)) details.append(evidence(unfilled.get(details)));
  unfilled.delete(details);
  if (!key || details.open === opened.has(key)) return;
  const permalink = details.querySelector(":scope > .body > .permalink");
  if (details.open) opened.add(key);
  else opened.delete(key);
  // After a close, the old place must go, because it would open its row again.
  if (!details.open) place = { at: details.closest("section").id };
  else if (permalink) place = placeOf(permalink);
  writeAddress("replaceState");
}

// Buttons

// `navigator.clipboard` is missing over plain HTTP, and refused in a sandbox. The older command works in both.
function copy(control, text, otherwise) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  control.dataset.label ??= control.textContent;
  document.addEventListener("copy", fill);
  control.textContent = document.execCommand("copy") ? "Copied" : otherwise;
  document.removeEventListener("copy", fill);
  setTimeout(() => (control.textContent = control.dataset.label), 2000);
}

function copyText(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  copy(button, button.previousElementSibling.textContent, "Press Ctrl+C");
}

function copyLink(anchor) {
  place = placeOf(anchor);
  writeAddress("replaceState");
  copy(anchor, anchor.href, "It is in the address bar");
}

function toggleTheme() {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
}

// A file that was copied out of its store has no index above it, and may have no other nights beside it.
function removeDeadLinks() {
  if (location.protocol !== "file:") return;
  const { location: stored, run } = document.body.dataset;
  const folder = decodeURIComponent(new URL(".", location).pathname);
  if (folder === `${stored}/`) return;
  byId("index")?.remove();
  if (!folder.split("/").at(-2).startsWith(run)) for (const anchor of all("a.night")) anchor.removeAttribute("href");
}

document.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copyText(event.target);
  const anchor = event.target.closest('a[href^="#"]');
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (anchor.matches(".permalink")) copyLink(anchor);
  else follow(anchor);
});
document.addEventListener("toggle", ({ target }) => toggled(target), true);
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  filters.search.focus();
});
byId("filters").addEventListener("input", ({ target }) => filtersChanged(target === filters.search));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("clear").addEventListener("click", () => clearFilters(FILTERS));
byId("chip").addEventListener("click", () => clearFilters(["group"]));
byId("widen").addEventListener("click", () => clearFilters(["status", "outcome", "within", "group"]));
byId("more").addEventListener("click", () => {
  addRows(PAGE).firstElementChild.focus();
  writeAddress("replaceState");
});
byId("theme").addEventListener("click", toggleTheme);
addEventListener("popstate", showAddress);
showAddress();
removeDeadLinks();
