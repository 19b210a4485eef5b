// Every page works without this. It keeps pages live, sends forms without losing what was typed, and helps to decide rows.
import { carryOnLooking, keepLive, localise } from "./live.js";
import "./forms.js";

document.documentElement.classList.add("has-script");
localise(document);
// In a long flow, the chosen step may lie outside what the graph and the timeline show.
for (const chosen of document.querySelectorAll(".scroll [aria-current]")) {
  const box = chosen.closest(".scroll");
  const [inner, outer] = [chosen, box].map((each) => each.getBoundingClientRect());
  box.scrollBy(inner.x - outer.x + (inner.width - outer.width) / 2, inner.y - outer.y + (inner.height - outer.height) / 2);
}
await carryOnLooking();
keepLive();
