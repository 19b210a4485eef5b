// Every page works without this. It keeps pages live, sends forms without losing what was typed, and helps to decide rows.
import { carryOnLooking, keepLive, localise } from "./live.js";
import "./forms.js";

document.documentElement.classList.add("has-script");
localise(document);
await carryOnLooking();
keepLive();
