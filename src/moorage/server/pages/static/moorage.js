// The pages work without this script. It keeps them fresh, searches as you type, and remembers light or dark.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 6000;
const TYPING_MS = 150;
const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

let shownVersion = "";
let latestRequest = 0;

// With `reorder`, the user has asked for other rows, so they change even under the pointer.
async function refresh(reorder = false) {
  const request = ++latestRequest;
  // A server that is stopped or overloaded accepts the connection and never answers.
  const overdue = setTimeout(() => request === latestRequest && root.toggleAttribute("data-offline", true), TIMEOUT_MS);
  try {
    const reply = await fetch(location.origin + location.pathname + location.search, {
      headers: { "If-None-Match": reorder || root.hasAttribute("data-held") ? "" : shownVersion },
      signal: AbortSignal.timeout(10 * TIMEOUT_MS),
    });
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("live");
    if (request !== latestRequest) return;
    root.toggleAttribute("data-offline", reply.status !== 304 && !fresh);
    if (!fresh) return;
    shownVersion = reply.headers.get("ETag") ?? "";
    root.removeAttribute("data-held");
    patch(document.getElementById("live"), fresh, reorder);
  } catch {
    if (request === latestRequest) root.toggleAttribute("data-offline", true);
  } finally {
    clearTimeout(overdue);
  }
}

// Only what differs is changed, so that focus, selection, scrolling and a screen reader's place survive.
function patch(shown, fresh, reorder) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.nodeType !== Node.ELEMENT_NODE) return shown.replaceWith(fresh);
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  if (shown.hasAttribute("data-rows")) return patchRows(shown, fresh, reorder);
  const [olds, news] = [[...shown.childNodes], [...fresh.childNodes]];
  news.forEach((node, place) => (olds[place] ? patch(olds[place], node, reorder) : shown.append(node)));
  olds.slice(news.length).forEach((node) => node.remove());
}

// Rows are matched by key. While the pointer is on one, their contents change but none of them moves.
function patchRows(shown, fresh, reorder) {
  const olds = new Map([...shown.children].map((row) => [row.dataset.key, row]));
  const news = [...fresh.children];
  const rows = news.map((row) => olds.get(row.dataset.key) ?? row);
  rows.forEach((row, place) => row === news[place] || patch(row, news[place], reorder));
  if (rows.length === shown.children.length && rows.every((row, place) => row === shown.children[place])) return;
  if (!reorder && matchMedia("(hover: hover)").matches && shown.matches(":hover")) {
    return root.toggleAttribute("data-held", true);
  }
  const kept = new Set(rows);
  [...shown.children].forEach((row) => kept.has(row) || row.remove());
  rows.forEach((row, place) => row === shown.children[place] || shown.insertBefore(row, shown.children[place] ?? null));
}

async function refreshKeepingFocus() {
  const focused = document.activeElement;
  await refresh();
  if (focused !== document.body && document.activeElement === document.body) {
    ([...document.links].find((link) => link.href === focused.href) ?? document.querySelector("main")).focus({
      preventScroll: true,
    });
  }
}

async function keepFresh() {
  if (!document.hidden) await refreshKeepingFocus();
  setTimeout(keepFresh, REFRESH_MS);
}

function urlOf(form, without) {
  const query = new URLSearchParams([...new FormData(form)].filter(([name, value]) => value && name !== without));
  return location.pathname + (query.size ? `?${query}` : "");
}

function searchAsYouType(form) {
  let timer;
  form.addEventListener("input", () => {
    document.querySelectorAll("a[data-remove]").forEach((link) => (link.href = urlOf(form, link.dataset.remove)));
    clearTimeout(timer);
    timer = setTimeout(() => {
      history.replaceState(null, "", urlOf(form));
      refresh(true);
    }, TYPING_MS);
  });
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", () => {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.setItem("theme", (root.dataset.theme = dark ? "light" : "dark"));
  });
  document.querySelectorAll("form[role=search]").forEach(searchAsYouType);
  if (document.body.hasAttribute("data-live")) setTimeout(keepFresh, REFRESH_MS);
});

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.select();
  }
});
