// The page is a file that does not change when the nights stop. So the reader's clock decides what is overdue.
"use strict";

const HOUR = 3600 * 1000;
const title = document.title;

function markOverdue() {
  let anyOverdue = false;
  for (const node of document.querySelectorAll("[data-started]")) {
    const hours = (Date.now() - Date.parse(node.dataset.started)) / HOUR;
    const overdue = hours > Number(document.body.dataset.overdueHours);
    anyOverdue ||= overdue;
    node.classList.toggle("overdue", overdue);
    if (!node.matches(".late")) continue;
    node.hidden = !overdue;
    node.querySelector(".ago").textContent = hours < 48 ? `${Math.floor(hours)} hours` : `${Math.floor(hours / 24)} days`;
  }
  document.body.classList.toggle("overdue", anyOverdue);
  document.getElementById("overdue")?.toggleAttribute("hidden", !anyOverdue);
  document.title = anyOverdue ? `overdue, ${title}` : title;
}

document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
});
markOverdue();
setInterval(markOverdue, 60 * 1000);
