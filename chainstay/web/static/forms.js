// Sends `data-send` forms in the background, so that one which is refused stays as it was filled in.

const UNREACHABLE = "The console does not answer. What you entered is still here, so try again in a moment.";
const MB = 1024 * 1024;
let leaving = false;
let checks = 0;
let typing;

const cellsOf = (root) => [...root.querySelectorAll("[name^='cell.']")];
const markedIn = (root) => root.querySelectorAll(".segments :checked:not([value=''])");

export function prepareForms() {
  for (const input of document.querySelectorAll("[data-remember]")) input.value ||= sessionStorage.name ?? "";
  const send = document.querySelector("[data-marked]");
  if (send) count(send.form);
}

async function post(form, data) {
  // Cells that are as they were stay behind, or a wide table would pass the limit on a form.
  for (const { name } of cellsOf(form)) {
    const was = name.replace("cell.", "was.");
    if (data.get(name) === data.get(was)) [name, was].forEach((each) => data.delete(each));
  }
  const response = await fetch(form.getAttribute("action") ?? location.href, {
    method: "POST",
    headers: { Accept: "application/json" },
    body: form.enctype === "multipart/form-data" ? data : new URLSearchParams(data),
  }).catch(() => null);
  if (!response) return { error: UNREACHABLE };
  return response.json().catch(() => ({ error: UNREACHABLE }));
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (!form.matches("[data-send]")) return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy") || !confirmed(form, submitter)) return;
  const data = new FormData(form, submitter);
  const limit = Number(form.dataset.limit);
  form.setAttribute("aria-busy", "true");
  const tooLarge = data.get("rows")?.size > limit && { error: `The file is larger than the limit of ${limit / MB} MB.` };
  const answer = tooLarge || (await post(form, data));
  if (answer.to) {
    leaving = true;
    // With only a fragment between them, the browser would not load the page again.
    history.replaceState(null, "", location.pathname + location.search);
    return location.assign(answer.to);
  }
  form.removeAttribute("aria-busy");
  const problem = form.querySelector("[data-problem]");
  // Messages put names in backticks.
  const parts = answer.error.split(/`([^`\n]+)`/);
  problem.replaceChildren(...parts.map((part, at) => (at % 2 ? Object.assign(document.createElement("code"), { textContent: part }) : part)));
  for (const summary of form.querySelectorAll("summary")) summary.parentNode.open ||= answer.error.includes(summary.textContent);
  problem.hidden = false;
  showCellProblems(form, answer.cells);
  (form.querySelector("[aria-invalid]") ?? problem).focus();
});

function confirmed(form, button) {
  const resends = form.querySelector(".segments [value='retry']:checked");
  const warning = button?.dataset.confirm ?? (resends && form.querySelector("[data-confirm]").dataset.confirm);
  const unseen = button?.dataset.whole && Number(button.dataset.count) - form.querySelectorAll("[data-row]").length;
  const question = [unseen > 0 && `${button.textContent}, of which ${unseen.toLocaleString()} are not on this page?`, warning];
  return !question.some(Boolean) || confirm(question.filter(Boolean).join("\n"));
}

document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-remember]")) sessionStorage.name = target.value;
  const row = target.closest("[data-row]");
  if (!row) return;
  if (target.matches("[name^='cell.']")) {
    const changed = target.value !== target.form.elements[target.name.replace("cell.", "was.")].value;
    target.closest(".editor").classList.toggle("changed", changed);
    // A correction is meant to be approved.
    if (changed && !markedIn(row).length) row.querySelector(".segments [value='approve']").checked = true;
  }
  count(target.form);
  clearTimeout(typing);
  if (target.form.querySelector(".changed, [aria-invalid]")) typing = setTimeout(check, 250, target.form);
});

// The server checks the cells, so that the rules are the very ones that the run goes by.
async function check(form) {
  const data = new FormData(form);
  const turn = ++checks;
  data.set("do", "check");
  const answer = await post(form, data);
  if (turn === checks) showCellProblems(form, answer.cells);
}

function showCellProblems(form, problems) {
  for (const cell of cellsOf(form)) {
    const row = cell.closest("[data-row]").dataset.row;
    const said = problems?.[row]?.[cell.name.slice(`cell.${row}.`.length)] ?? "";
    document.getElementById(`about.${cell.name}`).textContent = said.charAt(0).toUpperCase() + said.slice(1);
    said ? cell.setAttribute("aria-invalid", "true") : cell.removeAttribute("aria-invalid");
  }
}

function count(form) {
  const marked = markedIn(form).length;
  const send = form.querySelector("[data-marked]");
  send.disabled = !marked;
  send.textContent = marked ? `Send ${marked} decision${marked === 1 ? "" : "s"}` : "Mark rows to decide them";
  for (const button of form.querySelectorAll("[data-whole]")) {
    const rest = Number(button.dataset.count) - marked;
    button.hidden = !rest;
    const rows = rest > 1 ? `${rest.toLocaleString()} rows` : "row";
    button.textContent = `${button.dataset.whole} ${marked ? "the other" : rest > 1 ? "all" : "this"} ${rows}`;
  }
}

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-mark]")) return;
  // A row that is marked already keeps its decision.
  for (const row of target.form.querySelectorAll("[data-row]")) {
    if (!target.dataset.mark || !markedIn(row).length) row.querySelector(`.segments [value='${target.dataset.mark}']`).checked = true;
  }
  count(target.form);
});

// Arrow keys change a closed list one choice at a time, so only a pointer's choice is sent at once.
document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-filter] select") && !target.dataset.byKey) target.form.requestSubmit();
});
document.addEventListener("keydown", ({ target }) => target.matches("select") && (target.dataset.byKey = "yes"));
document.addEventListener("pointerdown", ({ target }) => delete target.dataset?.byKey);

addEventListener("beforeunload", (event) => {
  if (!leaving && (markedIn(document).length || document.querySelector(".editor.changed"))) event.preventDefault();
});
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
prepareForms();
