// Fetches this page again and again, and swaps in what changed. The server has escaped the agent's text.
const EVERY_MS = 2000;

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = document.querySelector("main");
  const parts = [...fresh.querySelector("main").children];
  for (const details of main.querySelectorAll("details")) {
    fresh.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  document.title = fresh.title;
  if (parts.length !== main.children.length) return main.replaceChildren(...parts);
  [...main.children].forEach((old, index) => {
    const selection = getSelection();
    const isBeingCopied = !selection.isCollapsed && old.contains(selection.anchorNode);
    if (isBeingCopied || old.isEqualNode(parts[index])) return;
    const scrolled = [...old.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
    old.replaceWith(parts[index]);
    parts[index].querySelectorAll(".scroll").forEach((table, at) => (table.scrollLeft = scrolled[at] ?? 0));
  });
}

async function keepLive() {
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepLive, EVERY_MS);
}

setTimeout(keepLive, EVERY_MS);
