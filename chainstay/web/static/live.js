// Brings a page up to date by fetching it again, and replacing each `data-live` region that has changed.
import { prepareForms } from "./forms.js";

const PAGE_ROWS = 50;
const served = new Map([...document.querySelectorAll("[data-live]")].map((region) => [region.id, region.outerHTML]));
let extended = false;

export function localise(root) {
  const today = new Date();
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.getAttribute("datetime"));
    const year = at.getFullYear() === today.getFullYear() ? undefined : "numeric";
    time.textContent = at.toLocaleString([], { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
    time.title = at.toLocaleString([], { dateStyle: "full", timeStyle: "long" });
  }
}

// The server stops a long search after a moment, and gives a link that goes on from there.
export async function carryOnLooking() {
  const rows = document.querySelector("[data-rows]");
  for (let more; (more = document.querySelector("[data-more]")) && rows.children.length < PAGE_ROWS; ) {
    const page = await fetchPage(more.href);
    if (!page) return;
    extended = true;
    localise(page);
    const next = page.querySelector("[data-next]");
    const none = page.querySelector(".none, .empty");
    rows.append(...(page.querySelector("[data-rows]")?.children ?? []));
    document.querySelector("[data-next]").replaceWith(next);
    if (none && !rows.children.length) (document.querySelector(".none") ?? rows.closest("table, ul")).replaceWith(none);
  }
}

export async function keepLive() {
  for (let seconds; (seconds = Number(document.body.dataset.refresh)); ) {
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    const page = document.hidden ? null : await fetchPage(location.href);
    if (!page) continue;
    document.title = page.title;
    const updated = [...page.querySelectorAll("[data-live]")].map(update);
    if (updated.every(Boolean)) document.body.dataset.refresh = page.body.dataset.refresh;
  }
}

async function fetchPage(address) {
  const response = await fetch(address).catch(() => null);
  document.getElementById("signed-out").hidden = response?.status !== 401;
  document.getElementById("offline").hidden = Boolean(response?.ok) || response?.status === 401;
  return response?.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
}

// False if the region is in use, and so is left for the next time.
function update(fresh) {
  const old = document.getElementById(fresh.id);
  const html = fresh.outerHTML;
  if (!old || served.get(fresh.id) === html || (extended && old.querySelector("[data-rows]"))) return true;
  if (isInUse(old)) return false;
  served.set(fresh.id, html);
  localise(fresh);
  const pairs = (selector) => {
    const others = fresh.querySelectorAll(selector);
    return [...old.querySelectorAll(selector)].map((each, index) => [each, others[index]]).filter(([, other]) => other);
  };
  for (const [was, now] of pairs("details")) now.open = was.open;
  const focused = pairs("a, button, summary, [tabindex]").find(([was]) => was === document.activeElement);
  const scrolled = pairs(".scroll, pre").map(([was, now]) => [now, was.scrollLeft, was.scrollTop]);
  old.replaceWith(fresh);
  for (const [now, left, top] of scrolled) now.scrollTo(left, top);
  // Only what still reads the same keeps the focus, or Enter could press a button that has just taken its place.
  if (focused && (!focused[0].matches("button") || focused[0].isEqualNode(focused[1]))) focused[1].focus({ preventScroll: true });
  prepareForms();
  return true;
}

function isInUse(region) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && region.contains(selection.anchorNode);
  return selected || Boolean(region.querySelector(":is(input, select, textarea, [data-problem]):focus, [aria-busy], :active"));
}
